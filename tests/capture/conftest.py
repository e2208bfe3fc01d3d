import pytest


@pytest.fixture(params=["uncompiled", pytest.param("compiled", marks=pytest.mark.slow)])
def either_way(request):
    if request.param == "uncompiled":
        request.getfixturevalue("compilations")
