"""Planning in rhyming couplets, after Ma and Rui (arXiv 2605.07984)."""

from mechplan.studies.rhyme.judge import rhymes
from mechplan.studies.rhyme.prompts import donor_rhyme, rhyme_pairs
from mechplan.studies.rhyme.study import study_rhyme

__all__ = ["donor_rhyme", "rhyme_pairs", "rhymes", "study_rhyme"]
