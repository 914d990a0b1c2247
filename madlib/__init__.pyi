from . import demo as demo
from . import distortion as distortion
from . import extraction as extraction
from . import fusion as fusion
from . import methods as methods
from . import report as report
from . import runs as runs
from .common.errors import InputError as InputError
from .decoding.answer import Answer as Answer
from .decoding.evidence import Evidence as Evidence
from .decoding.method import Logits as Logits
from .decoding.method import Method as Method
from .decoding.request import Request as Request
from .extraction import Weights as Weights
from .fusion import Coefficients as Coefficients
from .media import Clip as Clip
from .media import read_clip as read_clip
from .methods.linear import LinearMethod as LinearMethod
from .model import Model as Model
from .model import load as load
from .model import wrap as wrap
from .options import Frames as Frames
from .options import Prompt as Prompt
from .options import Sampling as Sampling
from .runs.record import record as record
from .runs.run import Run as Run

__version__: str
