"""Every long-form table of a run, by name."""

from collections.abc import Callable, Collection

import pandas as pd

from rejectbench.bench.report import attack_tables, leaderboard, study_tables, uncertainty
from rejectbench.bench.report.flags import flags_by_model, flags_table
from rejectbench.bench.report.stored import Run

Tables = dict[str, pd.DataFrame]
Builders = dict[str, Callable[[Run], pd.DataFrame]]

_WITH_FLAGS: Builders = {
    "leaderboard": leaderboard.leaderboard,
    "targeted": attack_tables.targeted,
    "untargeted": attack_tables.untargeted,
    "forced_rejection": attack_tables.forced_rejection,
    "rubbish": attack_tables.rubbish,
    "distances": attack_tables.distances,
}
_ALWAYS: Builders = {
    "flags": flags_table,
    "accuracy": leaderboard.accuracy,
    "error_curves": attack_tables.error_curves,
    "transfer": attack_tables.transfer,
}
_FROM_OTHER_SETS: Builders = {
    "screening": uncertainty.screening,
    "detection": uncertainty.detection,
    "equal_coverage": uncertainty.equal_coverage,
    "separation": uncertainty.separation,
    "risk_coverage": uncertainty.risk_coverage,
}
_FROM_STUDIES: Builders = {
    "variants": study_tables.variant_accuracy,
    "negatives": study_tables.negatives,
    "seeds": study_tables.seeds,
    "thresholds": study_tables.thresholds,
    "moons": study_tables.moons,
}


def build_tables(run: Run, only: Collection[str] | None = None) -> Tables:
    """Tables that the run has no records for are left out. "flags" is there even when it is empty."""
    builders = _ALWAYS | _WITH_FLAGS
    builders |= _FROM_OTHER_SETS if uncertainty.has_other_sets(run) else {}
    builders |= _FROM_STUDIES if run.has_studies else {}
    tables: Tables = {}
    for name, build in builders.items():
        if (only is None or name in only) and (len(table := build(run)) or name == "flags"):
            if name in _WITH_FLAGS and "flags" in tables:
                raised = flags_by_model(tables["flags"])
                table = table.assign(flags=[raised.get(model, "") for model in table.model])
            tables[name] = table
    return tables
