import pytest

from tests.support import assert_exports


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


@pytest.fixture
def exported(path):
    """Export, compare with JAX in LiteRT, and give the file's operators."""

    def export(fn, *args, **options):
        return assert_exports(fn, args, path, **options).operators

    return export
