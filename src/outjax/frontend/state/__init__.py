"""Running a model that changes its own variables as a pure function, and leaving it as it was."""

from outjax.frontend.state.libraries import holds_state, without_hijax
from outjax.frontend.state.model import Model, Variable
from outjax.frontend.state.refs import refuse_writes

__all__ = ["Model", "Variable", "holds_state", "refuse_writes", "without_hijax"]
