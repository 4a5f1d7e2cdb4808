-- One row for each table or view outside the system's schemas, those on the search path first.
select
    namespaces.nspname as schema_name,
    classes.relname as name,
    classes.relkind in ('v', 'm') as is_view,
    coalesce(obj_description(classes.oid, 'pg_class'), '') as comment,
    pg_table_is_visible(classes.oid) as is_visible
from pg_catalog.pg_class as classes
inner join pg_catalog.pg_namespace as namespaces on namespaces.oid = classes.relnamespace
where classes.relkind in ('r', 'p', 'f', 'v', 'm')
    and classes.relpersistence <> 't'
    and namespaces.nspname not in ('pg_catalog', 'information_schema')
    and $condition
order by is_visible desc, schema_name, name
