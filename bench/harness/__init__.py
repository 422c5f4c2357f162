"""From models, attacks and data to records: the judge, the jobs and the workers."""
