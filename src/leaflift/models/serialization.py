"""The model JSON format, in which models are stored, exported and written by hand."""

import json
import math
import re
import reprlib
from datetime import date
from typing import Any, NamedTuple, get_args

from leaflift import limits
from leaflift.errors import ModelError
from leaflift.models.model import Feature, FeatureKind, Model
from leaflift.models.tree import CategorySplit, Leaf, Link, Node, NumberSplit, Tree
from leaflift.models.validation import check_model_size, validate_model
from leaflift.names import format_label, suggest_name

FORMAT = "leaflift-model"
FORMAT_VERSION = 1

_SPLIT_KEYS = {"id", "feature", "left", "right", "missing"}
_MODEL_KEYS = {"format", "version", "features", "trees", "link", "bases", "about"}
_NAME_KEYS = ("target", "positive", "id")
_TOKEN_LIMITS = (
    (b"{", limits.MAX_NODES + limits.MAX_TREES + 2 * limits.MAX_COLUMNS, "nodes and other objects"),
    (b"[", limits.MAX_NODES, "lists"),
    (b":", 5 * limits.MAX_NODES, "keys"),
    (b",", 8 * limits.MAX_NODES, "values"),
)
_MAX_LABEL_LENGTH = 10_000
_INVALID_CHARACTERS = re.compile("[\0\ud800-\udfff]")
_TYPE_NAMES: dict[type, str] = {
    int: "an integer",
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
}


def to_json(model: Model) -> str:
    """Serialize `model` with one line per feature and node, so that the file can be diffed."""

    def dump_json(value: object) -> str:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)

    header = {"format": FORMAT, "version": FORMAT_VERSION, "link": model.link, "bases": model.bases}
    header |= {name: getattr(model, name) for name in _NAME_KEYS} | {"about": dict(model.about)}
    features = (
        {"name": f.name, "type": f.kind, "gaps": f.has_missing}
        | ({"labels": f.labels} if f.kind == "category" else {})
        for f in model.features
    )
    trees = (
        f'{{"output": {tree.output}, "nodes": [\n   '
        + ",\n   ".join(dump_json({"id": i} | _serialize_node(x)) for i, x in tree.nodes.items())
        + "]}"
        for tree in model.trees
    )
    members = [f"{dump_json(key)}: {dump_json(value)}" for key, value in header.items()]
    members.append('"features": [\n  ' + ",\n  ".join(map(dump_json, features)) + "]")
    members.append('"trees": [\n  ' + ",\n  ".join(trees) + "]")
    text = "{\n " + ",\n ".join(members) + "\n}\n"
    _check_size_limits(text.encode())  # never store what `from_json` would reject
    return text


def _serialize_node(node: Node) -> dict[str, Any]:
    if isinstance(node, Leaf):
        return {"value": node.value}
    sides = {True: "left", False: "right"}
    condition: dict[str, Any]
    if isinstance(node, CategorySplit):
        condition = {"in": sorted(node.labels), "unseen": sides[node.unseen_left]}
    else:
        thresholds = [x if math.isfinite(x) else str(x) for x in node.thresholds]
        condition = {"at_most": thresholds[0]} if len(thresholds) == 1 else {"cuts": thresholds}
    children = {"missing": sides[node.missing_left], "left": node.left, "right": node.right}
    return {"feature": node.feature} | condition | children


def from_json(text: str | bytes) -> Model:
    _check_size_limits(text.encode(errors="replace") if isinstance(text, str) else text)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"The model is not valid JSON: {error}.") from None
    return from_document(document)


def _check_size_limits(content: bytes) -> None:
    """Enforce the limits before parsing, which takes up to 30 bytes of memory per input byte."""
    limits.require_within(len(content), limits.MAX_MODEL_BYTES, "bytes in the model", ModelError)
    check_model_size(0, content.count(b'{"id":'))
    for token, max_count, description in _TOKEN_LIMITS:
        count = content.count(token)
        limits.require_within(count, max_count, f"{description} in the model's JSON", ModelError)


class _JsonObject(NamedTuple):
    """Type-checked access to the fields of a JSON object. `location` identifies it in errors."""

    fields: Any
    location: str

    def get_field[T](self, key: str, expected_type: type[T], default: T | None = None) -> T:
        value = self.fields.get(key, default) if isinstance(self.fields, dict) else None
        if type(value) is not expected_type:
            raise ModelError(f'{self.location} needs "{key}", as {_TYPE_NAMES[expected_type]}.')
        return value

    def get_choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> Any:
        if (value := self.get_field(key, str, default)[:100]) not in choices:
            hint = suggest_name(value, choices)
            raise ModelError(f'{self.location}: "{key}" can\'t be {value!r}. {hint}')
        return value

    def check_keys(self, known_keys: set[str]) -> None:
        if unknown := self.fields.keys() - known_keys:
            key = min(unknown)[:100]
            hint = suggest_name(key, sorted(known_keys))
            raise ModelError(f"{self.location} has an unknown key {key!r}. {hint}")


def from_document(document: object) -> Model:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModelError(f'A Leaflift model is a JSON object with "format": "{FORMAT}".')
    root = _JsonObject(document, "The model")
    if (version := root.get_field("version", int)) != FORMAT_VERSION:
        raise ModelError(
            f"The model has format version {version}, and this Leaflift reads version "
            f"{FORMAT_VERSION}.{' Upgrade Leaflift.' if version > FORMAT_VERSION else ''}"
        )
    root.check_keys(_MODEL_KEYS | set(_NAME_KEYS))
    trees = [_JsonObject(x, f"Tree {n}") for n, x in enumerate(root.get_field("trees", list), 1)]
    check_model_size(len(trees), sum(len(tree.get_field("nodes", list)) for tree in trees))
    target, positive, key = (
        None if document.get(name) is None else _parse_label(document[name], f'"{name}"')
        for name in _NAME_KEYS
    )
    features = root.get_field("features", list)
    limits.require_within(len(features), limits.MAX_COLUMNS, "features", ModelError)
    model = Model(
        features=tuple(map(_parse_feature, features)),
        trees=tuple(map(_parse_tree, trees)),
        link=root.get_choice("link", get_args(Link), "mean"),
        bases=tuple(_parse_number(x, '"bases"') for x in root.get_field("bases", list, [])),
        target=target,
        positive=positive,
        id=key,
        about=_check_metadata(root.get_field("about", dict, {})),
    )
    return validate_model(model)


def _check_metadata(about: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(about, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise ModelError(f'"about" can\'t be stored as JSON: {error}.') from None
    return about


def _parse_feature(fields: Any) -> Feature:
    name = _parse_label(_JsonObject(fields, "A feature").get_field("name", str), "A feature")
    feature = _JsonObject(fields, location := f"Feature {name!r}")
    feature.check_keys({"name", "type", "labels", "gaps"})
    kind = feature.get_choice("type", get_args(FeatureKind))
    if kind != "category" and "labels" in fields:
        raise ModelError(f'{location} is a {kind}, and only a category has "labels".')
    labels = feature.get_field("labels", list) if kind == "category" else []
    limits.require_within(len(labels), limits.MAX_LABELS, f"labels of {name!r}", ModelError)
    has_missing = feature.get_field("gaps", bool, False)
    return Feature(name, kind, tuple(_parse_label(x, location) for x in labels), has_missing)


def _parse_tree(tree: _JsonObject) -> Tree:
    tree.check_keys({"nodes", "output"})
    nodes: dict[int, Node] = {}
    for fields in tree.get_field("nodes", list):
        node_id = _JsonObject(fields, f"{tree.location}: a node").get_field("id", int)
        if node_id in nodes or not 0 <= node_id < 2**31:
            raise ModelError(f"{tree.location}: node id {node_id} is used twice or out of range.")
        nodes[node_id] = _parse_node(_JsonObject(fields, f"{tree.location}, node {node_id}"))
    return Tree(nodes, tree.get_field("output", int, 0))


def _parse_node(node: _JsonObject) -> Node:
    fields, location = node
    if "value" in fields:
        node.check_keys({"id", "value"})
        return Leaf(_parse_number(fields["value"], location))
    feature = _parse_label(node.get_field("feature", str), location)
    children = node.get_field("left", int), node.get_field("right", int)
    missing_left = node.get_choice("missing", ("left", "right"), "right") == "left"
    if "in" in fields:
        node.check_keys(_SPLIT_KEYS | {"in", "unseen"})
        labels = frozenset(_parse_label(label, location) for label in node.get_field("in", list))
        unseen_left = node.get_choice("unseen", ("left", "right"), "right") == "left"
        return CategorySplit(feature, labels, missing_left, unseen_left, *children)
    key = "cuts" if "cuts" in fields else "at_most"
    node.check_keys(_SPLIT_KEYS | {key})
    if key not in fields:
        raise ModelError(f'{location} needs a test: "at_most", "cuts" or "in".')
    values = node.get_field(key, list) if key == "cuts" else [fields[key]]
    thresholds = tuple(_parse_threshold(value, location) for value in values)
    return NumberSplit(feature, thresholds, missing_left, *children)


def _parse_threshold(value: object, location: str) -> float:
    if not isinstance(value, str):
        return _parse_number(value, location)
    if value in ("inf", "-inf"):
        return float(value)
    try:
        return float((date.fromisoformat(value) - date(1970, 1, 1)).days)
    except ValueError:
        raise ModelError(
            f"{location}: {value!r:.40} is neither a number nor a YYYY-MM-DD date."
        ) from None


def _parse_number(value: object, location: str) -> float:
    if type(value) is float or (type(value) is int and abs(value) < 1e308):
        return float(value)
    raise ModelError(f"{location}: {reprlib.repr(value)} is not a number.")


def _parse_label(value: object, location: str) -> str:
    text = format_label(value) if isinstance(value, str | int | float) else "\0"
    if len(text) > _MAX_LABEL_LENGTH or _INVALID_CHARACTERS.search(text):
        raise ModelError(f"{location}: {reprlib.repr(value)} can't be a name or label.")
    return text
