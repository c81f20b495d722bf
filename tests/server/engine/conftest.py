import pytest

from tests.support.tiny import ARCHITECTURES


@pytest.fixture(params=ARCHITECTURES)
def architecture(request):
    return request.param
