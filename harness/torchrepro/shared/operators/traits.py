"""The columns of the table of operators. The defaults describe an operator that has no row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

Formula = Literal[
    "attention",
    "distances",
    "embeddings",
    "groups",
    "norms",
    "optimizers",
    "products",
    "recurrent",
    "scaling",
]


class Kind(Enum):
    """What error an operator may make."""

    VIEW = auto()
    """It changes no values."""
    CONSTANT = auto()
    """It makes a tensor without reading one."""
    RANDOM = auto()
    CAST = auto()
    MOVE = auto()
    """Each element of its result is an element of an argument, or a constant."""
    BASIC = auto()
    """Arithmetic, which is correctly rounded."""
    FUNCTION = auto()
    """A function that is good to a few units in the last place of its result, however small."""
    PRODUCT = auto()
    """Sums of terms, good to a few roundings of those terms."""
    GENERAL = auto()
    """Any other operator. Its result may also be off by a few roundings of its typical size."""


class Family(Enum):
    """A family holds the public functions, and the kernels of both passes."""

    OTHER = auto()
    MATRIX = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    RECURRENT = auto()
    NORM = auto()
    SOFTMAX = auto()
    SCAN = auto()
    POOLING = auto()
    UNPOOLING = auto()
    RESAMPLING = auto()
    EMBEDDING = auto()
    CTC = auto()
    INDEXING = auto()
    OPTIMIZER = auto()


class Rerouted(Enum):
    """torch's composites and backward formulas take any dispatch mode for a tensor subclass."""

    ALWAYS = auto()
    WITHOUT_GRADIENT = auto()
    """Alone, it leaves out the vectors or indices that only a gradient needs."""
    AS_SPECTRAL_NORM = auto()
    """The same, for the orders that need singular values."""
    UNDER_AUTOCAST = auto()
    """Its kernel's own matrix products obey autocast, which a mode turns off."""
    IN_GRADIENT = auto()
    IN_VALUE_GRADIENT = auto()
    """Only in that of its last argument."""


class Exchange(Enum):
    """Whose tensors a collective takes, whether it cuts them up, and what it makes of them."""

    REDUCE = auto()
    BROADCAST = auto()
    GATHER = auto()
    SCATTER = auto()
    REDUCE_SCATTER = auto()
    ALL_TO_ALL = auto()

    @property
    def is_from_root(self) -> bool:
        return self in (Exchange.BROADCAST, Exchange.SCATTER)

    @property
    def cuts(self) -> bool:
        """Whether a rank gives each other rank another piece."""
        return self in (Exchange.SCATTER, Exchange.REDUCE_SCATTER, Exchange.ALL_TO_ALL)

    @property
    def joins(self) -> bool:
        """Whether a rank gets a piece from each."""
        return self in (Exchange.GATHER, Exchange.ALL_TO_ALL)

    @property
    def reduces(self) -> bool:
        return self in (Exchange.REDUCE, Exchange.REDUCE_SCATTER)


class Noise(Enum):
    """Rounding that known kernels add to that of their kind. `judge/noise` sizes each."""

    SCATTERED_SUM = auto()
    """It adds to its result term by term, and rounds it each time."""
    NARROW_SUM = auto()
    """On a CPU it keeps running sums in its input's type, even if that has 16 bits."""
    CHANNEL_SUMS = auto()
    """It subtracts each channel's mean gradient. CUDA rounds the partial sums that threads swap."""
    CENTRING = auto()
    """It scales an element and its mean apart, so even equal ones need not cancel."""
    CUBIC_WEIGHTS = auto()
    """The derivatives of its cubic weights add up to zero only to a rounding of each."""
    ROW_SUM = auto()
    """Fused attention forms the row sums of this gradient in another way."""
    ATTENTION_WEIGHTS = auto()
    """Fused attention rounds this result to its inputs' type, though its plain form does not."""
    STORED_SUM = auto()
    """Fused attention's backward pass gets this result back from a rounded logarithm of its sum."""
    ITERATION = auto()
    """cuSOLVER's Jacobi methods stop at a tolerance."""
    FACTORISATION = auto()
    """It is exact for a matrix that is near in norm, not in each element."""
    LOGARITHM_OF_A_SUM = auto()
    """The logarithm of a sum that is near 1 is only good to a rounding of 1."""
    SPECTRUM = auto()
    """A peak's rounding reaches every bin."""
    DIFFERENCE_OF_SQUARES = auto()
    INNER_PRODUCT = auto()
    """It rounds a product before it adds it to its first argument."""
    CROSS_TERMS = auto()
    """Each part of a complex result is a sum of two products, of which it may round only one."""
    EITHER_END = auto()
    """It may start from its second argument too."""
    QUOTIENT = auto()
    """Its inner product is that of a whole quotient, in at least float32."""
    CONVOLUTION = auto()
    """It may go through a transform, or add up windows and samples in its result's type."""
    ERF_TAIL = auto()
    """It adds an error function to 1, which leaves a rounding of 1 in its lower tail."""
    FIRST_ARGUMENT = auto()
    """Each result is a difference of two terms of the size of its first argument."""
    NARROW_ENDS = auto()
    """It rounds the ends of its range, or of its input's, to its result's type."""
    QUICK_EXP = auto()
    GATE = auto()
    """cuDNN's recurrent layers use a quick form of it."""


@dataclass(frozen=True)
class Traits:
    kind: Kind = Kind.GENERAL
    family: Family = Family.OTHER
    rank: int = 0
    """The number of spatial axes of a convolution, a pooling or a resampling, if it is fixed."""
    is_backward: bool = False
    is_private: bool = False
    """Only torch itself calls it, so it checks few of its arguments."""
    is_collective: bool = False
    exchange: Exchange | None = None
    peer: Literal["dst", "src", "any"] | None = None
    """It sends to one rank, or receives from one: the argument that names it."""
    ends_a_collective: bool = False
    is_wrapper: bool = False
    """Its kernel is Python code that only calls other operators."""
    is_custom: bool = False
    """Someone other than torch has registered it."""
    is_pointwise: bool = False
    is_fused: bool = False
    """It is one backend's form of what plain operators compute too."""
    is_gpu_only: bool = False
    dropout: tuple[int, str] | None = None
    """The position and name of the argument that holds its chance of dropping an element."""
    draws_mask: bool = False
    support: str | None = None
    """The test of `judge/draws.py` that its random values must pass."""
    reads_only_shape: bool = False
    rerouted: Rerouted | None = None
    """When this function takes other kernels under a dispatch mode than it does alone."""

    # What a call owes
    has_values: bool = True
    """False if it gives empty memory, or only answers a question."""
    is_uninitialised: bool = False
    gives_number: bool = False
    """It hands an element to Python."""
    is_about_dtypes: bool = False
    defined_results: int | None = None
    """The results after so many are workspaces, or differ between devices and dtypes."""
    result_flags: tuple[str | None, ...] = ()
    """For each result, the argument that must be true for it to be defined."""
    overwrites: bool = False
    """The old values of the argument that it writes to do not matter."""
    updates_statistics: bool = False
    """In training it writes to `running_mean` and `running_var`, which its schema does not say."""
    updates_its_state: bool = False
    """It writes to arguments after its first, as a fused optimizer does."""
    has_input_dtype: bool = False
    """It takes float32 parameters beside a 16-bit input, and answers in the input's dtype."""
    dtype_defaults: tuple[str, ...] = ()
    """The arguments that it fills in from its input's dtype when they are left out."""

    # What torch leaves open
    reads_layout: bool = False
    may_end_an_rnn: bool = False
    """Without cuDNN, a plain RNN shows only this, after ordinary products and activations."""
    runs_in_place: bool = False
    """It is not pointwise, and yet its `out` may be its input."""
    stores_by_index: str | None = None
    """The argument whose values it stores. Of several for one place, any one may stay."""
    has_open_tail: bool = False
    """It leaves the rows or columns beyond the last of its `offs` unwritten."""
    has_open_order: bool = False
    has_pivots: bool = False
    """Libraries measure a complex pivot in two ways, and either gives a right factorisation."""
    symmetry: Literal["eig", "eigh", "qr", "svd"] | None = None
    """Its results are defined only up to signs, phases, a basis or an order."""
    jumps_in: tuple[str, ...] = ()
    """The arguments in which its result is not continuous."""
    picks: Literal["an order", "the first", "any", "the commonest"] | None = None
    """Which of equal values its indices point to."""
    picks_unseen: bool = False
    """It gives its gradient to any of equal values, by a kernel that shows no indices."""
    blends_pixels: bool = False
    counts_bins: bool = False

    # Its right values and its rounding
    formula: Formula | None = None
    """The module of `judge/oracles/formulas` that computes it from plain operators."""
    has_float64_form: bool = True
    dense_form: Literal["the same", "itself"] | None = None
    """What gives its results on sparse tensors, from dense ones."""
    requantizes: bool = False
    """It turns numbers into levels, or levels into numbers."""
    is_bound_to_device: bool = False
    """It takes a workspace from its forward pass, which each device fills in its own way."""
    skips_gradcheck: bool = False
    """By design its gradient differs from its finite differences."""
    is_separable: bool = False
    """It can resample one axis at a time."""
    split: Literal["slices", "factors", "input", "samples"] | None = None
    """How a call can be cut into independent parts, if it is not pointwise."""
    multiplies: bool = False
    """It calls a matrix product inside, in whatever format the program allows for those."""
    autocasts_inside: bool = False
    """Autocast passes it by, and then acts on the matrix products that its kernel calls."""
    is_linear: bool = False
    """Its results are sums of products of its arguments' elements."""
    noise: tuple[Noise, ...] = ()

    # Made-up inputs
    domain: Literal["positive", "unit", "divisor", "probabilities"] | None = None
    needs: Literal["its forward pass", "a matrix", "a definite matrix", "an order"] | None = None
    """What random values would lack, so that a call on them would be invalid or ill-posed."""
    joins_rows: bool = False
    """Its rows look independent, but are so only for some values or at some sizes."""
    takes_out: bool = False
    """Its generator's calls may be given `out=`."""
    is_fuzzed: bool = True

    # Its kin
    alias_of: str | None = None
    """The plain name under which the triggers of known faults list it."""
    runs_kernel_of: str | None = None
    kin: str | None = None
    """`fuzz` takes the faults of operators with one kin for one fault, as they share kernels."""

    def defines(self, place: int, argument: Callable[[str], object]) -> bool:
        """Whether the result at `place` has a defined value. `argument` gives one by its name."""
        flag = self.result_flags[place] if place < len(self.result_flags) else None
        is_listed = self.defined_results is None or place < self.defined_results
        return is_listed and (flag is None or bool(argument(flag)))

    @property
    def is_product(self) -> bool:
        return self.family in (Family.MATRIX, Family.CONVOLUTION)

    @property
    def is_cudnn_rnn(self) -> bool:
        return self.formula == "recurrent" and self.is_gpu_only
