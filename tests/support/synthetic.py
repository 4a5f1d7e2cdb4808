"""A seeded table of synthetic telecom customers, generated inside DuckDB at any size."""

TARGET, POSITIVE, NEGATIVE = "churn", "yes", "no"

# `{u}` is a uniform draw from [0, 1), a different one for each column.
_NUMBER_FORMULAS = {
    "age": "cast(18 + floor(62 * {u}) as integer)",
    "tenure": "cast(floor(120 * pow({u}, 1.5)) as integer)",
    "fee": "round(20 + 100 * {u}, 2)",
    "usage": "-300 * ln(1 - {u})",
    "income": "round(15000 * exp(2.2 * {u}))",
    "support_calls": "cast(floor(-1.8 * ln(1 - {u})) as integer)",
    "balance": "round(4000 * pow({u}, 3) - 200, 2)",
    "satisfaction": "10 * {u}",
}
LABELS = {
    "contract": ("monthly", "one year", "two years"),
    "payment": ("card", "transfer", "cheque", "direct debit"),
    "service": ("basic", "plus", "premium"),
    "region": ("north", "south", "east", "west", "centre", "islands"),
    "channel": ("shop", "web", "phone", "partner", "door to door"),
    "device": ("android", "iphone", "feature phone", "tablet"),
    "segment": ("student", "family", "single", "senior", "small business", "corporate", "public"),
    "paperless": ("no", "yes"),
}
NUMBER_COLUMNS, TEXT_COLUMNS = tuple(_NUMBER_FORMULAS), tuple(LABELS)

_LOG_ODDS = """
    -0.9 + 0.018 * (fee - 70) - 0.014 * (tenure - 48) + 0.28 * least(support_calls, 6)
    - 0.16 * (satisfaction - 5) + 0.5 * sin(usage / 120) + 0.0006 * (age - 48) * (age - 48)
    - 0.25 * ln(income / 45000) + 0.4 * (balance < 0)::integer
    + case contract when 'monthly' then 0.3 when 'one year' then -0.5 else -1.2 end
    + case payment when 'cheque' then 0.5 when 'direct debit' then -0.4 else 0 end
    + case service when 'basic' then 0.01 * (fee - 50) when 'premium' then -0.4 else 0 end
    + 0.4 * (region in ('south', 'islands'))::integer + 0.5 * (channel = 'partner')::integer
    + 0.6 * (device = 'iphone' and age < 35)::integer - 0.5 * (segment = 'family')::integer
    + 0.2 * (paperless = 'yes')::integer - 0.6
"""


def create_customers(connection, table, rows, seed=0, columns=16, kind="table"):
    """Create or replace `table`: `id`, `columns` attributes, and the outcome `churn` (yes or no).

    The first 16 attributes, 8 numeric and 8 text, determine the outcome. Any others are noise,
    alternately numeric and text. A table with fewer `rows` and the same `seed` is a prefix of a
    larger one. `kind` is "table" or "view".
    """

    def build_uniform_sql(stream):
        bits = f"hash(xor(hash(id), hash({seed * 10_000 + stream})))"
        return f"(({bits} >> 11) / {2**53}e0)"

    def build_categorical_sql(labels):  # earlier labels are more common
        return f"{list(labels)}[1 + cast(floor({len(labels)} * pow({{u}}, 1.3)) as integer)]"

    formulas = _NUMBER_FORMULAS | {
        name: build_categorical_sql(labels) for name, labels in LABELS.items()
    }
    for n in range(len(formulas) + 1, columns + 1):
        formulas[f"extra_{n}"] = "round(100 * {u}, 2)" if n % 2 else build_categorical_sql("abcde")
    attributes = ", ".join(
        f"{formula.format(u=build_uniform_sql(stream))} as {name}"
        for stream, (name, formula) in enumerate(formulas.items(), 1)
    )
    probability = f"1 / (1 + exp(-({_LOG_ODDS})))"
    connection.execute(f"""
        create or replace {kind} {table} as
        select *,
            if({build_uniform_sql(0)} < {probability}, '{POSITIVE}', '{NEGATIVE}') as {TARGET}
        from (select id, {attributes} from range(1, {rows + 1}) as ids(id))
    """)
