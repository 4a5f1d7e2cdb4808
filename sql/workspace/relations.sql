-- One row for each persistent table or view in the workspace's own schema.
select table_name as name, false as is_view, comment, sql as definition
from duckdb_tables()
where database_name = current_database() and schema_name = current_schema()
union all
select view_name as name, true as is_view, comment, sql as definition
from duckdb_views()
where not internal and database_name = current_database() and schema_name = current_schema()
