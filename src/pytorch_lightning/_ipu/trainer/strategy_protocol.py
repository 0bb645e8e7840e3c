"""What a run needs of ``IPUStrategy``, which imports this folder and so cannot be imported by it."""

import os
from typing import Any, Dict, List, Optional, Protocol, Union

from ...plugins.precision.ipu import IPUPrecision
from ...trainer.states import RunningStage
from ..base.options import GivenOptions
from ..device.settings import Compilation


class ConfiguredStrategy(Protocol):
    """The strategy's settings, and the records that a run fills in for it. ``IPUStrategy`` documents each."""

    given_options: GivenOptions
    ipus_per_replica: Union[int, str]
    autoreport: bool
    autoreport_dir: Optional[str]
    executable_cache_dir: Union[str, os.PathLike, None]
    compile_only: bool
    max_compiles: int
    static_graph: bool
    whole_step: bool
    poptorch_models: Dict[RunningStage, Any]
    compilations: List[Compilation]
    program_texts: List[str]

    @property
    def precision_plugin(self) -> IPUPrecision: ...

    @property
    def training_opts(self) -> Any: ...

    def options_for(self, stage: Optional[RunningStage]) -> Any: ...
