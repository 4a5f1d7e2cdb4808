-- One row for each result stored under $prefix, with the run that made it, oldest first.
-- A table that the user has since dropped or replaced no longer names that run in its comment.
with objects as (
    select database_name, schema_name, table_name as name, comment from duckdb_tables()
    union all
    select database_name, schema_name, view_name as name, comment from duckdb_views()
)

select results.table_name, results.suffix, results.engine, runs.*
from leaflift_results as results
inner join leaflift_runs as runs on runs.run_id = results.run_id
left join objects
    on lower(objects.name) = lower(results.table_name)
    and objects.database_name = current_database()
    and objects.schema_name = current_schema()
where lower(results.prefix) = lower($prefix)
    and (results.engine <> 'duckdb' or contains(objects.comment, results.run_id))
order by runs.started_at, results.suffix
