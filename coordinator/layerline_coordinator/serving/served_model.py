"""One revision of a model, with the pipeline that runs it."""

from dataclasses import dataclass

from layerline.protocol.api_settings import ApiSettings
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.interface.outputs import ModelInfo
from layerline_coordinator.pipeline.supervisor import Supervisor
from layerline_coordinator.serving.model import Model


@dataclass(frozen=True)
class ServedModel:
    """Joins a model to its supervisor and engine, and derives the limits on its requests."""

    model: Model
    supervisor: Supervisor

    @property
    def engine(self) -> Engine:
        return self.supervisor.engine

    @property
    def settings(self) -> ApiSettings:
        return self.supervisor.directive.api

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its completion together."""
        planned = self.supervisor.directive.plan.sizing.context
        return min(planned, self.settings.batch_tokens or planned)

    @property
    def input_tokens(self) -> int:
        """The most tokens in a prompt."""
        return min(self.context - 1, self.settings.input_tokens or self.context)

    def info(self) -> ModelInfo:
        model = self.model
        return ModelInfo(model.name, model.revision, self.context, self.input_tokens, model.sampling_defaults)
