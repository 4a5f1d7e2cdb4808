-- One row for each table or view whose own name could be the last part of $name.
select
    database_name, schema_name, table_name, false as is_view, comment,
    current_database(), current_schema()
from duckdb_tables()
where ends_with(lower($name), lower(table_name))
union all
select
    database_name, schema_name, view_name, true as is_view, comment,
    current_database(), current_schema()
from duckdb_views()
where not internal and ends_with(lower($name), lower(view_name))
