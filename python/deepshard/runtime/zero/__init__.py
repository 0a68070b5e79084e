"""DeepSpeed's other path to `zero`."""

from ..._unsupported import refuse_other_names
from ...zero import GatheredParameters, Init, ZeroParamStatus
from . import partition_parameters

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "partition_parameters"]
__getattr__ = refuse_other_names(__name__)
