"""Evaluates the tops of many trees at once, with QuickScorer bit masks.

Each exit has one bit in a sequence of 64-bit words. One lookup per feature fetches, for all words,
the exits that are consistent with the row's value. The AND of these masks leaves one bit per tree.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, product
from operator import or_, xor

from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.branchless.conditions import WORD_BITS, ConditionCompiler, to_lower_bound
from leaflift.compiler.branchless.descent import CompiledTops, NodeTable
from leaflift.compiler.branchless.nodes import (
    apply_operator,
    build_reference,
    call_function,
    cast_value,
    encode_structs,
    extract_element,
    pack_bits,
    reduce_terms,
    to_gray_code,
)
from leaflift.compiler.branchless.planner import TreePlan
from leaflift.models.bins import FeatureBins, iterate_set_bits
from leaflift.models.tree import CategorySplit, NumberSplit, Split

_WORD_SIZE = 64
_WORD_MASK = (1 << WORD_BITS) - 1
# A lookup table has a row per threshold and a field per word, so batching bounds its size.
_WORDS_PER_BATCH = 64
_MAX_CLASS_COMBINATIONS = 256  # of the categories that share one lookup
_MAX_LINEAR_SEARCH_BOUNDS = 31

_Word = list[TreePlan]  # the trees whose exits share a word, from its lowest bit


def compile_mask_tops(
    plans: Sequence[TreePlan], conditions: ConditionCompiler, node_table: NodeTable
) -> CompiledTops:
    tops = CompiledTops([{}, {}, {}])  # stages: search blocks, mask lookups, words
    words = _pack_words(plans)
    for start in range(0, len(words), _WORDS_PER_BATCH):
        batch = words[start : start + _WORDS_PER_BATCH]
        masks = _add_mask_lookups(tops, batch, conditions)
        for index, word in enumerate(batch):
            name, lanes = f"word_{start + index}", list(_assign_lanes(word))
            # Subtracting 1 in each lane turns the bit of exit i into i ones, for `bit_count`.
            lowest_bits = build.literal(sum(1 << shift for _, shift in lanes))
            exit_bits = reduce_terms(exp.BitwiseAnd, masks[index])
            tops.stages[2][name] = apply_operator(exp.Sub, exit_bits, lowest_bits)
            for plan, shift in lanes:
                lane_mask = build.literal((1 << len(plan.exits) - 1) - 1 << shift)
                lane = apply_operator(exp.BitwiseAnd, build_reference(name), lane_mask)
                exit_code = cast_value(call_function("bit_count", lane), "bigint")
                offset = build.literal(node_table.add_tree(plan, range(len(plan.exits))))
                tops.exit_indexes.append((plan, apply_operator(exp.BitwiseOr, exit_code, offset)))
    for plan in plans:
        if not plan.top:
            tops.exit_indexes.append((plan, build.literal(node_table.add_tree(plan, [0]))))
    return tops


def _pack_words(plans: Sequence[TreePlan]) -> list[_Word]:
    """Assign trees to words by best-fit decreasing bin packing."""
    words: list[_Word] = []
    by_free_bits: list[list[_Word]] = [[] for _ in range(_WORD_SIZE)]
    for plan in sorted((p for p in plans if p.top), key=lambda p: -len(p.exits)):
        size = len(plan.exits)
        free_bits = next((n for n in range(size, _WORD_SIZE) if by_free_bits[n]), _WORD_SIZE)
        if free_bits == _WORD_SIZE:
            words.append([])
        word = words[-1] if free_bits == _WORD_SIZE else by_free_bits[free_bits].pop()
        word.append(plan)
        by_free_bits[free_bits - size].append(word)
    return words


def _assign_lanes(word: _Word) -> Iterator[tuple[TreePlan, int]]:
    """Yield each tree and its bit offset. The sign bit is never set: 0 - 1 yields the same ones."""
    return zip(word, accumulate((len(plan.exits) for plan in word), initial=0), strict=False)


def _add_mask_lookups(
    tops: CompiledTops, words: Sequence[_Word], conditions: ConditionCompiler
) -> list[list[exp.Expr]]:
    """Add each feature's lookup to `tops`, and return the masks to AND for each word."""
    thresholds = _collect_thresholds(words)

    def partition_bins(split: Split) -> tuple[int, int]:
        if isinstance(split, CategorySplit):
            classes = conditions.label_classes[split.feature]
            left, bin_count = classes.get_left_mask(split), classes.count
        else:
            bins = FeatureBins(conditions.features[split.feature], thresholds[split.feature])
            left, bin_count = bins.get_left_mask(split), bins.missing_bin + 1
        return left, left ^ ((1 << bin_count) - 1)

    excluded = _find_excluded_exits(words, partition_bins)
    lookups: list[tuple[exp.Expr, list[int]]] = []  # a table index, and the exits it excludes
    for feature, feature_thresholds in thresholds.items():
        bounds = [*map(to_lower_bound, feature_thresholds), math.nan]
        name = f"block_{len(tops.tables)}_{len(lookups)}"
        build_value = partial(conditions.encode_number, feature)
        index, bin_indexes = _add_bin_search(tops, name, build_value, bounds)
        lookups.append((index, [excluded[feature][i] for i in bin_indexes]))
    class_counts = {n: x.count for n, x in conditions.label_classes.items() if n in excluded}
    for names in _group_categories(class_counts):
        combinations = product(*(excluded[name] for name in reversed(names)))
        rows = [reduce(or_, combination) for combination in combinations]
        lookups.append((conditions.encode_classes(names, 1), rows))

    all_exits = [(1 << sum(len(plan.exits) for plan in word)) - 1 & _WORD_MASK for word in words]
    masks: list[list[exp.Expr]] = [[] for _ in words]
    for index, rows in lookups:
        name, affected_bits = f"allowed_{len(tops.tables)}", reduce(or_, rows)
        affected = [n for n in range(len(words)) if affected_bits >> n * _WORD_SIZE & _WORD_MASK]
        table = ([all_exits[n] & ~(row >> n * _WORD_SIZE) for n in affected] for row in rows)
        if affected:
            field_types = {f"w{n}": "bigint" for n in affected}
            tops.tables[f"{name}_list"] = encode_structs(table, field_types)
            tops.stages[1][name] = extract_element(f"{name}_list", index)
        for n in affected:
            masks[n].append(build_reference(f"{name}.w{n}"))
    return masks


def _collect_thresholds(words: Sequence[_Word]) -> dict[str, tuple[float, ...]]:
    thresholds: dict[str, set[float]] = defaultdict(set)
    for split in (split for word in words for plan in word for split in plan.top.values()):
        if isinstance(split, NumberSplit):
            thresholds[split.feature].update(split.thresholds)
    return {feature: tuple(sorted(values)) for feature, values in thresholds.items()}


def _find_excluded_exits(
    words: Sequence[_Word], partition_bins: Callable[[Split], tuple[int, int]]
) -> dict[str, list[int]]:
    """Return, by feature and bin, the mask of the exits that it can't reach, across all words."""
    # An XOR difference array: the exits whose state differs from that in the previous bin.
    deltas: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    bin_counts: dict[str, int] = {}
    for word_index, word in enumerate(words):
        for plan, shift in _assign_lanes(word):
            excluded_bins: dict[int, dict[str, int]] = {plan.tree.root: {}}  # by node and feature
            for node_id, split in plan.top.items():
                path, (left, right) = excluded_bins.pop(node_id), partition_bins(split)
                bin_counts[split.feature] = (left | right).bit_length()
                inherited = path.get(split.feature, 0)
                excluded_bins[split.left] = path | {split.feature: inherited | right}
                excluded_bins[split.right] = path | {split.feature: inherited | left}
            for bit, node_id in enumerate(plan.exits, word_index * _WORD_SIZE + shift):
                for feature, mask in excluded_bins[node_id].items():
                    for bin_index in iterate_set_bits(mask ^ (mask << 1)):
                        deltas[feature][bin_index] |= 1 << bit
    return {
        feature: list(accumulate((deltas[feature].get(i, 0) for i in range(bin_count)), xor))
        for feature, bin_count in bin_counts.items()
    }


def _group_categories(class_counts: dict[str, int]) -> list[list[str]]:
    """Group the categories that share one lookup, by first-fit decreasing bin packing."""
    groups: list[list[str]] = []
    for name in sorted(class_counts, key=lambda name: -class_counts[name]):
        for group in groups:
            if math.prod(class_counts[x] for x in (*group, name)) <= _MAX_CLASS_COMBINATIONS:
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def _add_bin_search(
    tops: CompiledTops, name: str, build_value: Callable[[], exp.Expr], bounds: Sequence[float]
) -> tuple[exp.Expr, list[int]]:
    """Build a value's 1-based index into a list, and return that list of bin indexes with it.

    The bin index is the number of `bounds` at or below the value. `bounds` ascend and end in NaN,
    for missing values. Many bounds take a jump search, of about 2 * sqrt(n) comparisons, which adds
    the block's bounds to `tops` as column `name`.
    """
    if len(bounds) <= _MAX_LINEAR_SEARCH_BOUNDS:
        return _build_linear_search(build_value, bounds)
    # A comparison with a constant costs half as much, so there are more blocks than bounds in one.
    size = 1 << round(math.log2(len(bounds) / 2) / 2)
    padded = [*bounds, *[math.nan] * (-(len(bounds) + 1) % size)]
    block_index, blocks = _build_linear_search(build_value, padded[size - 1 :: size])
    field_types = {f"bound_{i}": "double" for i in range(size - 1)}
    rows = [(*padded[i * size : (i + 1) * size - 1], i * size) for i in blocks]
    tops.tables[f"{name}_list"] = encode_structs(rows, field_types | {"first": "bigint"})
    tops.stages[0][name] = extract_element(f"{name}_list", block_index)
    block_bounds = [build_reference(f"{name}.{field}") for field in field_types]
    code = _count_bounds(build_value, block_bounds)
    bin_indexes = [0] * (len(padded) + 1)
    for count in range(len(bin_indexes)):
        bin_indexes[count - count % size + to_gray_code(count % size)] = min(count, len(bounds))
    return call_function("xor", code, build_reference(f"{name}.first")), bin_indexes[::-1]


def _build_linear_search(
    build_value: Callable[[], exp.Expr], bounds: Sequence[float]
) -> tuple[exp.Expr, list[int]]:
    """Return what `_add_bin_search` does, by comparing the value with every bound."""
    counts = {to_gray_code(count): count for count in range(len(bounds) + 1)}
    index = _count_bounds(build_value, [build.literal(bound) for bound in bounds])
    return index, [counts.get(code, 0) for code in range(max(counts), -1, -1)]


def _count_bounds(build_value: Callable[[], exp.Expr], bounds: Sequence[exp.Expr]) -> exp.Expr:
    """Count the ascending `bounds` at or below the value, as a complemented Gray code.

    The comparisons form a thermometer code, in which each toggles one bit of the Gray code. The
    complement is negative, so it indexes a list from its end.
    """
    tests = [apply_operator(exp.GTE, build_value(), bound) for bound in bounds]
    shifts = range(len(tests).bit_length())
    return pack_bits([reduce_terms(exp.NEQ, tests[(1 << n) - 1 :: 2 << n]) for n in shifts], -1)
