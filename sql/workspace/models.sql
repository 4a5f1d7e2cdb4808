-- One row for each version of each model.
select
    models.name,
    models.version,
    models.kind,
    models.target,
    models.positive,
    models.trees,
    models.leaves,
    date_trunc('second', runs.started_at) as stored_at,
    models.run_id
from leaflift_models as models
left join leaflift_runs as runs on runs.run_id = models.run_id
order by models.name, models.version
