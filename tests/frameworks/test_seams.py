import pytest

from waypost.interop import seams


class Owner:
    def _save(self, path):
        pass


def test_any_release_whose_seams_fit_is_taken():
    seams.check("pytest", Owner, {"_save": ["path"]})
    with pytest.raises(ImportError, match=r"_save\(file\), which now takes \(path\) in pytest"):
        seams.check("pytest", Owner, {"_save": ["file"]})


def test_a_missing_framework_names_its_extra():
    with pytest.raises(ImportError, match='not installed.*"no_such_framework" extra'):  # noqa: SIM117
        with seams.importing("no_such_framework"):
            import no_such_framework  # noqa: F401


def test_a_moved_import_is_told_from_a_missing_framework():
    with pytest.raises(ImportError, match="cannot work with this pytest"), seams.importing("pytest"):
        from pytest import _moved  # noqa: F401
