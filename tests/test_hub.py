import huggingface_hub
import pytest
from huggingface_hub.utils import _http, httpx

import partita
from conftest import make_soils, quick_fit
from fixture_cases import MODEL_DIRECTORY
from partita import PartitaError
from stand_ins import use_local_hub


@pytest.fixture(scope="module")
def model():
    return quick_fit(make_soils(100))


@pytest.fixture
def mock_transport(monkeypatch, tmp_path):
    """Return a function that routes the real hub client's requests to a handler."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)

    def install_handler(handler):
        transport = httpx.MockTransport(handler)
        huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport))

    yield install_handler
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("public", [False, True])
def test_push_creates_a_repository_with_the_requested_visibility(
    model, public, tmp_path, monkeypatch
):
    repository = use_local_hub(monkeypatch, tmp_path)
    assert model.push("someone/soils", public) == "https://hub.invalid/someone/soils"
    assert repository.private is not public
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(("public", "message"), [(True, "is private"), (False, "is public")])
def test_push_rejects_a_repository_with_the_other_visibility(
    model, public, message, mock_transport
):
    requests = []

    def handle_request(request):
        requests.append((request.method, request.url.path))
        if request.method == "POST":
            return httpx.Response(409, json={"url": str(request.url.join("/someone/soils"))})
        return httpx.Response(200, json={"id": "someone/soils", "private": public})

    mock_transport(handle_request)
    with pytest.raises(PartitaError, match=f"^someone/soils {message}"):
        model.push("someone/soils", public, overwrite=True)
    assert requests == [("POST", "/api/repos/create"), ("GET", "/api/models/someone/soils")]


@pytest.mark.parametrize(
    "failure",
    [httpx.ConnectError, httpx.ReadTimeout, httpx.ProxyError, httpx.DecodingError, 401, 404, 500],
)
def test_a_failed_request_raises_partita_error(model, failure, mock_transport):
    def handle_request(request):
        if isinstance(failure, int):
            return httpx.Response(failure)
        raise failure("")

    mock_transport(handle_request)
    with pytest.raises(PartitaError, match="upload to someone/soils failed"):
        model.push("someone/soils")
    with pytest.raises(PartitaError, match=r"someone/soils is not a local .* download failed"):
        partita.load("someone/soils")


@pytest.mark.parametrize("error_type", [httpx.WriteError, RuntimeError])
def test_a_failed_transfer_raises_partita_error(model, error_type, tmp_path, monkeypatch):
    def fail_upload(*_, **__):
        raise error_type("connection reset")

    use_local_hub(monkeypatch, tmp_path)
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", fail_upload)
    with pytest.raises(PartitaError, match=f"{error_type.__name__}: connection reset"):
        model.push("someone/soils")


@pytest.mark.parametrize("name", ["format1-table-gaussian", "format2-table-dirichlet"])
def test_push_of_earlier_table_model_requires_confirmation(name, run, tmp_path, monkeypatch):
    repository = use_local_hub(monkeypatch, tmp_path / "hub")
    model = partita.load(MODEL_DIRECTORY / name, "cpu")
    with pytest.raises(PartitaError, match="allow_disclosure=True"):
        model.push("someone/soils")
    model.save("saved")
    assert "--allow-disclosure" in run("push saved someone/soils")
    assert repository.private is None  # it was not created
    assert "Saved the model" in run("push saved someone/soils --allow-disclosure")
    assert len(repository.commits) == 1


def test_push_accepts_earlier_image_model(tmp_path, monkeypatch):
    repository = use_local_hub(monkeypatch, tmp_path)
    partita.load(MODEL_DIRECTORY / "format2-images-gaussian", "cpu").push("someone/bars")
    assert len(repository.commits) == 1


def test_push_rejects_an_invalid_id_before_any_request(model, mock_transport):
    mock_transport(lambda request: pytest.fail(f"unexpected request to {request.url}"))
    with pytest.raises(PartitaError, match="upload to a/b/c failed"):
        model.push("a/b/c")
