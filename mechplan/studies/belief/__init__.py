"""When an agent moves badly: did it not know, or not use what it knew?"""

from mechplan.studies.belief.regret.decomposition import decompose
from mechplan.studies.belief.regret.values import fit_values
from mechplan.studies.belief.study import study_belief

__all__ = ["decompose", "fit_values", "study_belief"]
