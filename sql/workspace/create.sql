-- Leaflift's own tables. A change here needs a new format version, and a migration.
create table leaflift_meta (format_version integer not null);
comment on table leaflift_meta is 'The format of Leaflift''s tables in this workspace.';
comment on column leaflift_meta.format_version is 'Leaflift refuses a format newer than its own.';

create table leaflift_models (
    name varchar not null,
    version integer not null,
    kind varchar not null,
    target varchar,
    positive varchar,
    trees integer not null,
    leaves integer not null,
    run_id varchar not null,
    definition varchar not null
);
comment on table leaflift_models is 'One row for each version of each model.';
comment on column leaflift_models.name is 'What --model takes.';
comment on column leaflift_models.version is 'From 1. --model name@2 picks one.';
comment on column leaflift_models.kind is 'tree, forest or boosting.';
comment on column leaflift_models.target is 'The column that holds the outcome.';
comment on column leaflift_models.positive is 'The label whose probability the model gives.';
comment on column leaflift_models.trees is 'Number of trees.';
comment on column leaflift_models.leaves is 'Number of leaves, in all trees.';
comment on column leaflift_models.run_id is 'The run that stored this version.';
comment on column leaflift_models.definition is 'The whole model, as JSON.';

create table leaflift_runs (
    run_id varchar not null,
    started_at timestamp not null,
    command varchar not null,
    options varchar not null,
    model varchar,
    model_version integer,
    sql_form varchar,
    row_count bigint,
    seconds double not null,
    summary varchar not null,
    notes varchar not null
);
comment on table leaflift_runs is 'One row for each command that changed the workspace.';
comment on column leaflift_runs.run_id is 'The run''s key.';
comment on column leaflift_runs.started_at is 'When it began, in UTC.';
comment on column leaflift_runs.command is 'The command, such as score.';
comment on column leaflift_runs.options is 'Its options, as JSON.';
comment on column leaflift_runs.model is 'The model that it used or stored.';
comment on column leaflift_runs.model_version is 'That model''s version.';
comment on column leaflift_runs.sql_form is 'The form of SQL that the model was compiled to.';
comment on column leaflift_runs.row_count is 'Rows that it read.';
comment on column leaflift_runs.seconds is 'How long it took.';
comment on column leaflift_runs.summary is 'Its headline figures, as JSON.';
comment on column leaflift_runs.notes is 'What it told the user, as a JSON list.';

create table leaflift_results (
    table_name varchar not null,
    prefix varchar not null,
    suffix varchar not null,
    run_id varchar not null,
    engine varchar not null
);
comment on table leaflift_results is 'One row for each result table: the run that made it.';
comment on column leaflift_results.table_name is 'The table or view.';
comment on column leaflift_results.prefix is 'The model''s name, or the value of --into.';
comment on column leaflift_results.suffix is 'The kind of result, such as scores.';
comment on column leaflift_results.run_id is 'Its run in leaflift_runs.';
comment on column leaflift_results.engine is 'duckdb for this workspace, else the engine that holds it.';
