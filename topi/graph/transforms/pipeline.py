"""The built-in passes, in order."""

from topi.graph.transforms import Pass
from topi.graph.transforms.appends import respell_appends
from topi.graph.transforms.compounds import claim_compounds
from topi.graph.transforms.cse import share_common_subexpressions
from topi.graph.transforms.dce import remove_dead_code
from topi.graph.transforms.fold import fold_constants
from topi.graph.transforms.fuse import fuse
from topi.graph.transforms.layout import choose_layouts
from topi.graph.transforms.peephole import fold_batch_norms, keep_digits_of_logarithms
from topi.graph.transforms.quantize import multiply_as_integers, settle_scales
from topi.graph.transforms.writes import copy_outliving_views, skip_copies_before_writes


def built_in_passes() -> list[Pass]:
    return [
        remove_dead_code,
        multiply_as_integers,  # Before folding dequantises the weights.
        fold_constants,
        settle_scales,
        share_common_subexpressions,
        claim_compounds,  # Before anything changes the calls that a vendor's pattern names.
        fold_batch_norms,
        keep_digits_of_logarithms,
        skip_copies_before_writes,
        respell_appends,
        copy_outliving_views,
        fuse,
        choose_layouts,  # Last, since it names values that other passes would replace.
    ]
