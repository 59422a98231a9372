"""The words in which people and torch speak of a fault.

The dashboard runs these patterns too, so each must mean the same in Python and in JavaScript.
They are matched as whole words, in text that has only lower-case letters, digits and single
spaces, and in which `conv2d` is `conv 2d`.
"""

from dataclasses import dataclass
from enum import Enum


class WordRole(Enum):
    SYMPTOM = "symptom"
    """It tells of a fault wherever it stands."""
    COMPLAINT = "complaint"
    """An everyday word for a symptom. Inside an error's message it means something else."""
    SUBJECT = "subject"
    """An operator or a pass, which narrows a search."""
    SYNONYM = "synonym"


@dataclass(frozen=True)
class Concept:
    term: str
    role: WordRole
    pattern: str


def _concepts(role: WordRole, **patterns: str) -> list[Concept]:
    return [Concept(term, role, rf"\b(?:{pattern})\b") for term, pattern in patterns.items()]


CONCEPTS = (
    *_concepts(
        WordRole.SYMPTOM,
        nan=r"(?<!lacks )nans?(?! to num)|not a number|non ?finite|not finite",
        segfault=r"sigsegv|seg ?fault\w*|segmentation (fault|violation)|signal 11|exit ?code 139",
        abort=r"sigabrt|aborted core dumped|python error aborted|signal 6|exit ?code 134"
        r"|double free|corrupted (size|double linked)|free invalid (next size|pointer)"
        r"|heap corruption|tcache",
        oom=r"oom|out ?of ?memory\w*|peak memory far above",
        wrong=r"tensor likes are not (close|equal)|jacobian mismatch|lacks nan",
    ),
    *_concepts(
        WordRole.COMPLAINT,
        inf=r"infs?|infinit(y|ies|e)",
        wrong=r"wrong(ly)?|incorrect(ly)?|inaccura\w+|imprecise|differ(s|ent|ently|ence)?"
        r"|mismatch\w*|garbage|off by|silent(ly)?|(not|t) match|diverg\w+"
        r"|unexpected|inconsisten\w+|discrepanc\w+|miscompil\w+|(in)?correctness|corrupts?"
        r"|non ?determinis\w+|numeric(al)? errors?",
        slow=r"slow\w*|hangs?|hanging|hung|stuck|freez\w+|time ?out|timed out|time far above"
        r"|never (returns|ends|finishes)|takes forever|perf(ormance)?|latency",
        crash=r"crash\w*|core dump\w*|dies|died|raises?|throws?",
        oom=r"(much|more|high) memory|memory (use|usage|leak|spike|blow\w*)",
    ),
    *_concepts(
        WordRole.SUBJECT,
        convtranspose=r"conv(olution)? ?transpose\w*|transposed conv\w*|deconv\w*",
        conv=r"convs?|conv ?transpose\w*|\w*convolution\w*|deconv\w*",
        flexattention=r"flex ?attention\w*|flex",
        multihead=r"multi ?head ?attention|mha",
        attention=r"(scaled dot product )?((flash|efficient|cudnn) )?attention|\w+attention\w*"
        r"|sdpa|mha|attn",
        batchnorm=r"\w*batch ?norm\w*",
        layernorm=r"\w*layer ?norm\w*",
        groupnorm=r"\w*group ?norm\w*",
        gridsample=r"\w*grid ?sampl\w+",
        interpolate=r"interpolat\w+|upsampl\w+",
        avgpool=r"\w*(avg|average) ?pool\w*",
        maxpool=r"\w*max ?pool\w*",
        pool=r"\w*pool(ing)?",
        matmul=r"matmul\w*|(add|b|badd|baddb)?mm(backward\d)?|gemm|matrix (product|multipl\w+)",
        ctc=r"ctc( ?loss\w*)?",
        bce=r"bce\w*|binary cross entropy",
        nll=r"nll( ?loss\w*)?|(?<!binary )cross ?entropy( ?loss)?",
        embeddingbag=r"embedding ?bag\w*",
        lstm=r"lstm\w*",
        gru=r"gru(cell)?",
        rnn=r"rnns?|lstm\w*|gru(cell)?|recurrent",
        fft=r"i?[rh]?fft\w*|i?stft",
        compile=r"compil(e|ed|er|ing)|inductor\w*|dynamo",
        gradient=r"(?<!no )grads?|gradients?|\w*backwards?\d?|backprop\w*|autograd|derivatives?",
    ),
    *_concepts(
        WordRole.SYNONYM,
        float16=r"float16|fp16|half( precision)?",
        bfloat16=r"bfloat16|bf16",
        float32=r"float32|fp32",
        float64=r"float64|fp64",
        float8=r"float8|fp8",
        autocast=r"autocast|amp|mixed precision",
        cuda=r"cuda|gpus?",
        optimizer=r"optim|optimi[sz]ers?",
        jvp=r"jvps?|forward (mode|ad)( ad)?|jacfwd",
        hessian=r"hessians?|(double|second) (order )?(backward|derivative|grad)\w*|second order",
        strided=r"strided|strides?|non ?contiguous|not contiguous|discontiguous",
        inplace=r"in ?place|mutat\w+",
        scheduler=r"schedulers?|lr|sequentiallr|exponentiallr",
        large=r"large|huge|big|very large|2g|4g|2 3[12]|int32 max|int max",
        overflow=r"overflow\w*",
        eval=r"eval(uation)?|inference",
        channelslast=r"channels? ?last|nd?hwc|memory format",
        onednn=r"onednn|mkl ?dnn|dnnl",
        pad=r"pad|padding|padded",
    ),
)
"""All are looked for in the whole text. Their words are then taken out of it, in this order."""

FILLER = (  # noqa: SIM905
    "a about after all always am an and any are as at aten be became become becomes been before "
    "broken bug but by can case default did do does during error f fail failed failing fails for "
    "from functional get gets getting give gives go goes got has have how i if in into is issue it "
    "its keeps me my native nn no not of on only or our problem produces py pytorch result results "
    "return returned returns s so some sometimes suddenly t than that the their then there this "
    "loss step steps training value values output outputs tensor tensors input inputs "
    "eager cause causes should same like it non two see will can cannot could doesn isn "
    "to too torch under use used uses using very was we what when where which while why with"
).split()
"""Words that tell no case from another."""

ENDING = r"(?<=[a-z]{3})(?:ing|ed|es|e|(?<!s)s)\b"
"""What is cut from a word, so that `scale`, `scales` and `scaled` are one term."""

ON_TOPIC = r"\b(?:(py)?torch|aten|cuda|cudnn|tensors?|runtimeerror|train\w*|model|loss|epochs?)\b"
"""A text with none of these, no symptom, and a word that no case has, is about something else."""

EXCEPTION = r"\b[a-z]+(?:error|exception)\b"
"""It marks a text as a pasted error."""
