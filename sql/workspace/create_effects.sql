-- Added in format 2.
create table leaflift_effects (
    name varchar not null,
    version integer not null,
    run_id varchar not null,
    is_from_reference boolean not null,
    definition varchar not null,
    fit varchar not null
);
comment on table leaflift_effects is 'One row for each model version that has an effect model.';
comment on column leaflift_effects.name is 'The scoring model.';
comment on column leaflift_effects.version is 'Its version.';
comment on column leaflift_effects.run_id is 'The run that fitted the effect model.';
comment on column leaflift_effects.is_from_reference is 'False if it was fitted on --validate rows.';
comment on column leaflift_effects.definition is 'The effect model, as JSON.';
comment on column leaflift_effects.fit is 'Its terms and priors, for the cautious profit, as JSON.';
