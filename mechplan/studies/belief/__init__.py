"""When an agent moves badly: did it not know, or not use what it knew?"""

from mechplan.studies.belief.decomposition import decompose
from mechplan.studies.belief.study import study_belief
from mechplan.studies.belief.values import fit_values

__all__ = ["decompose", "fit_values", "study_belief"]
