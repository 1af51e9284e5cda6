import pytest

from harness.data import import_graph


@pytest.fixture
def import_files(tmp_path):
    """Imports into tmp_path/out. Text or bytes are written to a file, as is (name, content)."""

    def import_files(suffix=".csv", **options):
        for role in ("nodes", "edges", "labels"):
            value = options.get(role)
            if isinstance(value, str | bytes | tuple):
                name, content = value if isinstance(value, tuple) else (role + suffix, value)
                options[role] = tmp_path / name
                options[role].write_bytes(content.encode() if isinstance(content, str) else content)
        return import_graph(tmp_path / "out", **options)

    return import_files
