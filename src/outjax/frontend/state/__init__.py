"""Running a model that changes its own variables as a pure function, and leaving it as it was."""

from outjax.frontend.state.libraries import holds_state
from outjax.frontend.state.model import Model, Variable

__all__ = ["Model", "Variable", "holds_state"]
