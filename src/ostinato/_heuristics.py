"""The cost model that all devices share: one guess for an unknown size, and the thresholds of fusion and scheduling.

Nothing here changes an answer beyond rounding. What differs between devices is in their `Hardware`.
"""

from __future__ import annotations

from collections.abc import Mapping

from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply
from ostinato._symbolic.dim import Atom, Axis, Dim, Position, evaluate
from ostinato._symbolic.index import loops
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import find, substitute

# What a size is taken to be when it is not known at compile time, as far as its bounds allow.
TYPICAL_SIZE = 128
# The batch and the other sizes of the requests whose kernels are built while a model is still being compiled.
LIKELY_REQUESTS = (1, TYPICAL_SIZE), (8, 4 * TYPICAL_SIZE)
# What it is taken to be when asking what would happen if it were large.
LARGE_SIZE = 1 << 16

# Lowering

# An Einsum is compiled again for sizes at which its order costs this many times another's, and this much more.
EINSUM_TOLERANCE = 4
EINSUM_SLACK = 1 << 26
# In taps of a window: one more pass over a tensor.
PASS_COST = 6
# A mixture of experts sorts its tokens into this many groups for each expert, and one more for what is left over. Fewer
# would leave more rows empty, and more would read an expert's weights more often.
GROUPS_PER_EXPERT = 4

# Matching attention

# How many maps may stand between its two products.
MAX_ATTENTION_MAPS = 20
# How many terms of its mask are searched for the keys that it hides.
MAX_MASK_TERMS = 600
# Values that are too wide for one tile have their scores computed again for each slice. So few are stored instead.
MAX_STORED_SCORES = 1 << 24

# Batching ensembles

# Fewer alike members than this are compiled one by one.
MIN_ENSEMBLE = 4
# The longest chain of values in a member. It keeps recursion shallow.
MAX_MEMBER_DEPTH = 48

# Matching recurrences

# The most values in a cell, and the most products of the state with a block of weights.
MAX_CELL_VALUES = 96
MAX_RECURRENCE_GATES = 4

# Fusion

# The longest chain of terms in one kernel. It keeps compile time linear in a model's depth, and recursion shallow.
MAX_KERNEL_DEPTH = 120
# How many operations on indices alone are repeated at every use rather than stored.
FREE_OPERATIONS = 8
# In simple operations: a launch, storing an element and loading it again, and a function such as exp.
LAUNCH_COST = 1 << 12
STORE_COST = 2
FUNCTION_COST = 16
# One lane reduces up to this many elements by itself, or more if they are a window that slides.
SHORT_REDUCTION = 8
SHORT_WINDOW = 256
# With fewer channels than this, as in an image, a convolution gains nothing from having them last.
FEW_CHANNELS = 8
# Nor does a depthwise one, if a row is as long as this many windows.
LONG_IMAGE_ROW = 10
# A depthwise one with a longer window than the above has its channels first, if a row has this many pixels.
PLANAR_ROW = 24
# A constant that outgrows its sources by more elements than this, as a tiled mask may, is computed at run time.
MAX_FOLDING_GROWTH = 1 << 24

# Kernel passes

# Products are fused horizontally if their columns are multiples of this, so that few tiles straddle two of them.
COLUMN_ALIGNMENT = 32
# Longer pointwise kernels gain little from saving a launch, and would only take longer to compile.
MAX_POINTWISE_TERMS = 400
# The most steps of all the reductions in one, which are unrolled.
MAX_JOINED_STEPS = 32
# Up to this many elements at each point of the free axes, a launch costs more than the points that are masked off.
MAX_MASKED_POINTS = 1 << 13
# Every block of a product reads all that its prologue does.
MAX_PROLOGUE_OPERANDS = 2
# A smaller table is not worth the scattered reads of looking it up in a product's packed weights.
MIN_TIED_BYTES = 1 << 14

# Scheduling

# A reduction is split if it has fewer rows than this for each unit, and a row is more than this many launches' work.
FEW_ROWS_PER_UNIT = 2
LONG_ROW_LAUNCHES = 4
# Up to this many contiguous elements of a row are too few for a unit's lanes, which then span several rows.
SHORT_STRETCH = 64
INTERLEAVED_ROWS = 16
# From this many elements on, a tensor is taken to be streamed from memory.
STREAMED_SIZE = 1 << 19
# Scanning an element takes about as long as reducing this many.
SCAN_COST = 4
# The numbers of parts that are tried for a product's depth, and the least depth of a part.
DEPTH_PARTS = (2, 3, 4, 6, 8, 9, 12, 16)
MIN_PART_DEPTH = 32
# These are tried too for a deep product, while each part keeps at least this depth.
MANY_DEPTH_PARTS = (32, 64, 128, 256)
MIN_DEEP_PART_DEPTH = 256
# The depth is split only while the parts together have at most this many sums for each unit.
MAX_PARTIAL_SUMS_PER_UNIT = 1 << 16
# Quantised weights are unpacked into scratch memory only if they take at most this much of it.
MAX_UNPACKED_BYTES = 1 << 29
# A stored mask is surveyed for attention of more queries than this, over all heads.
MIN_SURVEYED_ROWS = 4096
# A step of a serial scatter takes about as long as a launch. The parallel schedules take about this many, without a
# reduction and with one.
WINNER_LAUNCHES = 4
SORT_LAUNCHES = 16
# A scatter reduces a long run of updates in pieces of this many, a power of two, and in at most this many levels.
RUN_PIECE = 32
RUN_LEVELS = 3
# How many steps along a run have their loads in flight together.
STEPS_IN_FLIGHT = 4
# What is tried for a sort: the items that are ranked by comparing all pairs, the runs that a round merges, and the
# items that their minimum stands for.
SORT_BLOCKS = (16, 32, 64, 128, 256, 512, 1024, 2048)
MERGE_FANS = (2, 4, 8, 16, 32)
SELECTION_CHUNKS = (4, 8, 16, 32, 64)
# For this many items or more of a row, NumPy's vectorised sort is worth ending a segment for.
MIN_HOST_SORT = 128
# It selects among about this many in the time of one more call.
HOST_CALL_ITEMS = 1 << 15
# In comparisons: a load or a store at an index that was computed.
PROBE_COST = 16
# How many loads that wait for one another take the time of a launch.
PROBES_PER_LAUNCH = 4
# A row that may be longer than this at run time takes the block and fans, and the chunks, below. One more round merges
# all the runs that are left.
MAX_PLANNED_SORT = 1 << 16
UNBOUNDED_SORT = (128, 16, 16, 16)
UNBOUNDED_SELECTION = (16, 8)

# Memory

# How many readers a kernel counts for, if many of its blocks read the same elements.
REREADS = 16
# So that branches do not wait for one another, up to this many free slots are passed over for a new one. That is not
# done for a buffer of more bytes than this, whose kernel has the device to itself anyway.
MAX_IDLE_SLOTS = 16
MAX_BRANCH_BYTES = 1 << 24


_FUNCTIONS = frozenset({Op.DIVIDE, Op.REMAINDER, Op.SQRT, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.POWER})


def operation_count(terms: object) -> int:
    """What some expressions cost, in simple operations."""
    return sum(FUNCTION_COST if term.op in _FUNCTIONS else 1 for term in find(terms, Apply))


@memoized
def typical(size: Dim) -> int:
    """A size, with the guess in the place of each unknown in it."""
    unknowns = (atom for atom in find(size, Atom) if not atom.children)
    return evaluate(substitute(size, {atom: _guess(atom) for atom in unknowns}), {})


@memoized
def typical_stride(offset: Dim, axis: Axis) -> float:
    """How far an offset moves at an axis's first step or, if that is not at all, on average.

    An index that is looked up is taken to keep pace with the axes that it is looked up by.
    """

    def place(step: int) -> int:
        index: Mapping[Position, int] = {each: step * (axis in loops([each])) for each in find(offset, Position)}
        return typical(substitute(offset, index))

    start, last = place(0), max(typical(axis.extent) - 1, 1)
    return abs(place(1) - start) or abs(place(last) - start) / last


def _guess(unknown: Atom) -> int:
    low, high = unknown.range
    return max(low, min(TYPICAL_SIZE, high))
