import pytest


@pytest.fixture(scope="module", params=["numpy", "onnx", "tvm"])
def backend(request):
    return request.param
