"""Recognition of concentrations by their headings, as whole-number ones resemble counts."""

import re
from collections.abc import Sequence

_ELEMENT = (
    "A[glrsu]|B[aeir]?|C[adelorsu]?|Dy|E[ru]|Fe?|G[ade]|H[efgo]?|I[nr]?|Kr?|L[aiu]|M[gno]|N[abdei]?"
    "|Os?|P[bdrt]?|R[abehnu]|S[bceimnr]?|T[abehilm]|U|V|W|Xe|Yb?|Z[nr]"
)
# An element, an isotope or a formula, with any qualifier: Zn, Sr88, SiO2, Cu_ICP.
_FORMULA = re.compile(rf"(?:\d*(?:{_ELEMENT}))+\d*(?:[\W_].*)?")
_UNIT = re.compile(
    r"(?i)(?:^|[\W_])(?:pp[mbt]|wt|[munpµμ]?(?:g|mol|eq)[/_. ]?(?:kg|g|[dm]?l|m3|t))(?:$|[\W_])"
)
# Letters such as B and C also name the columns of counts.
_MIN_MATCH_FRACTION = 0.75


def are_concentrations(names: Sequence[object]) -> bool:
    """Whether nearly all of `names` have a unit of concentration, or are distinct formulas.

    Numbered names, such as S1, S2 and S3, are one formula.
    """
    texts = list(map(str, names))
    formulas = {re.sub(r"\d", "", text) for text in texts if _FORMULA.fullmatch(text)}
    unit_count = sum(bool(_UNIT.search(text)) for text in texts)
    return max(len(formulas), unit_count) > _MIN_MATCH_FRACTION * len(texts)
