"""Every route's guards, bad requests, and other people's text and processes."""

import http.client
import json
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from nbgpu.model import Kind
from nbgpu.server.http.handlers import ROUTES
from support.gpu import MIB, libraries
from support.server import Server, is_running
from support.waiting import wait_for

DOCS = "nbgpu/docs/causes"
CALLS = [
    ("GET", "nbgpu/api/snapshot", "read"),
    ("GET", "nbgpu/api/kernels/{}/restart", "read"),
    ("POST", "nbgpu/api/kernels/{}/restart", "write"),
    ("DELETE", "nbgpu/api/kernels/{}/death", "write"),
    ("POST", "nbgpu/api/explain", "read"),
    ("GET", DOCS, "read"),
]
every_call = pytest.mark.parametrize(("method", "path", "action"), CALLS, ids=[f"{m} {p}" for m, p, _ in CALLS])
#: Refuses whatever the request's own header names, so that one server serves for every rule.
CONFIG = """
from jupyter_server.auth import Authorizer
class Refusing(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return handler.request.headers.get("X-Refuse") != f"{action} {resource}"
c.ServerApp.authorizer_class = Refusing
"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server(shared_machine):
    (shared_machine.folder / "config.py").write_text(CONFIG)
    return Server(shared_machine, f"--config={shared_machine.folder / 'config.py'}")


@pytest.fixture(scope="module")
def reused_kernel(server):
    kernel = server.notebook("guarded.ipynb")
    kernel.ok("%load_ext nbgpu\nprecious = 1")
    return kernel


@pytest.fixture
def kernel(reused_kernel):
    """No request in this file may get through to it."""
    yield reused_kernel
    assert reused_kernel.eval("precious") == 1


@pytest.fixture
def readable_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield folder


def test_no_route_is_missing_from_these_tests():
    offered = {
        (method.upper(), pattern.replace("([^/]+)", "{}").lstrip("/"))
        for pattern, handler in ROUTES
        for method in ("get", "head", "post", "put", "patch", "delete")
        if method in vars(handler)
    }
    assert offered | {("GET", DOCS)} == {(method, path) for method, path, _ in CALLS}


@every_call
@pytest.mark.parametrize("headers", [{}, {"Authorization": "token wrong"}], ids=["no token", "wrong token"])
def test_a_login_is_needed(server, kernel, method, path, action, headers):
    # With a matching XSRF pair, so that nothing but the login is lacking.
    headers = {**headers, "Cookie": "_xsrf=same", "X-XSRFToken": "same"}
    answer = server.request(method, path.format(kernel.id), headers=headers, allow_redirects=False)
    if path == DOCS:
        assert (answer.status_code, urlsplit(answer.headers["Location"]).path) == (302, "/login")
    else:
        assert answer.status_code == 403
    assert kernel.id not in answer.text


@every_call
@pytest.mark.parametrize("resource", ["nbgpu", "kernels"])
def test_the_authorizer_is_asked(server, kernel, method, path, action, resource):
    headers = {**server.headers, "X-Refuse": f"{action} {resource}"}
    assert server.request(method, path.format(kernel.id), headers=headers).status_code == 403


def test_a_user_who_may_not_write_may_still_look(server, kernel):
    headers = {**server.headers, "X-Refuse": "write kernels"}
    assert server.get("nbgpu/api/snapshot", headers=headers).ok
    assert server.post("nbgpu/api/explain", {"text": ""}, headers=headers).ok


@pytest.mark.parametrize(("method", "path"), [(method, path) for method, path, _ in CALLS if method != "GET"])
def test_a_login_by_cookie_needs_the_xsrf_token(server, kernel, method, path):
    cookies = {**server.get("api/status").cookies, "_xsrf": "right"}

    def status(kernel_id, **headers):
        body = {"text": ""}
        return server.request(method, path.format(kernel_id), headers=headers, cookies=cookies, json=body).status_code

    assert status(kernel.id) == status(kernel.id, **{"X-XSRFToken": "wrong"}) == 403
    assert status(kernel.id, **{"X-XSRFToken": "right", "Origin": "http://elsewhere.invalid"}) in (403, 404)
    assert status("none", **{"X-XSRFToken": "right"}) == (404 if "{}" in path else 200)


@every_call
@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_refused(server, kernel, method, path, action, chunked):
    body = json.dumps({"text": "x" * (MIB if "explain" in path else 1024)}).encode()
    answer = server.request(method, path.format(kernel.id), data=iter([body]) if chunked else body)
    assert answer.status_code == 413
    assert answer.json()["message"].startswith("The body is larger than 1")


@every_call
def test_a_huge_body_is_refused_before_it_is_sent(server, kernel, method, path, action):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    connection.request(method, "/" + path.format(kernel.id), headers={**server.headers, "Content-Length": 100 * MIB})
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("kernels/{}/restart", b'{"end_detached": "false"}', "true or false"),
        ("kernels/{}/restart", b"end_detached=1", "JSON object"),
        ("kernels/{}/restart", b"[]", "JSON object"),
        ("explain", b"\xff\xfe\xfd", "JSON object"),
        ("explain", b"[" * 200_000, "JSON object"),
        ("explain", b"{}", '"text"'),
        ("explain", b'{"text": ["a"]}', '"text"'),
        ("explain", b'{"text": "a", "kernel_id": 7}', '"kernel_id"'),
    ],
    ids=range(8),
)
def test_a_bad_body_gets_one_sentence(server, kernel, path, body, words):
    answer = server.post(f"nbgpu/api/{path.format(kernel.id)}", data=body)
    assert answer.status_code == 400
    assert words in answer.json()["message"]


def test_a_bad_address_gets_one_sentence_as_json(server, kernel):
    missing = server.post(f"nbgpu/api/kernels/{MARKUP}/restart")
    assert (missing.status_code, missing.json()["message"][:25]) == (404, "This server has no kernel")
    assert missing.headers["Content-Type"].startswith("application/json")
    assert missing.headers["X-Content-Type-Options"] == "nosniff"
    for since in ("yesterday", "nan", "1e999"):
        assert server.get("nbgpu/api/snapshot", params={"since": since}).status_code == 400


@pytest.mark.parametrize("noise", [MARKUP, "\ud800 \0 \x1b]0;title\x07"], ids=["markup", "controls"])
def test_any_text_can_be_explained(server, kernel, noise):
    text = f"{noise}\nRuntimeError: CUDA out of memory. Tried to allocate 4.00 GiB {noise}"
    answer = server.post("nbgpu/api/explain", {"text": text, "kernel_id": kernel.id})
    assert (answer.headers["Content-Type"], answer.json()["kind"]) == ("application/json", "gpu_oom")


def test_a_process_is_shown_by_name_and_never_by_its_command_line(shared_machine, server, kernel, readable_folder):
    # Only root can start another user's process. The rule is the same for one's own.
    as_another = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
    # A pid whose process has no CUDA library is taken for one from outside a container.
    cuda = shutil.copy(libraries() / "libcuda.so.1", readable_folder)
    variables = {"KEY": "hunter2", "LD_PRELOAD": cuda}
    other = shared_machine.start("hunter2", "600", executable="sleep", env=variables, **as_another)
    wait_for(lambda: cuda in Path(f"/proc/{other.pid}/maps").read_text())
    shared_machine.gpu.set_faults(ghost_pid=other.pid)

    def listed():
        return [it for it in server.snapshot()["devices"][0]["processes"] if it["pid"] == other.pid]

    (process,) = wait_for(listed)
    assert (process["name"], process["own"], process["kernel_id"]) == ("sleep", not as_another, None)
    text = "RuntimeError: CUDA out of memory. Tried to allocate 7.00 GiB"
    finding = server.post("nbgpu/api/explain", {"text": text, "kernel_id": kernel.id}).text
    assert "nobody" not in finding
    assert "hunter2" not in finding + server.get("nbgpu/api/snapshot").text + server.get("metrics").text

    bystander_of = server.notebook("restarts.ipynb")
    assert bystander_of.restart(end_detached=True)["remaining"] == []
    assert is_running(other.pid)
    bystander_of.shut_down()
    shared_machine.gpu.set_faults()


def test_journals_are_private_whatever_the_umask(shared_machine, server):
    kernel = server.notebook("private.ipynb")
    kernel.ok("import os; os.umask(0)\n%load_ext nbgpu\n%gpu_config --limit 1GB")
    assert kernel.run("os.kill(os.getpid(), 9)").status == "died"
    kernel.wait_for_row(lambda row: row["death"] and row["pid"])
    folder = shared_machine.runtime / "nbgpu"
    paths = [folder, *folder.rglob("*")]
    assert {"info", "state", f"{kernel.id}.death"} <= {path.name for path in paths}
    assert [path for path in paths if path.exists() and path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)] == []
    kernel.connect()  # Jupyter's own shutdown fails on a kernel that is still starting
    kernel.shut_down()


def test_the_causes_page_has_every_section_that_it_or_a_finding_links_to(server):
    page = server.get(DOCS)
    assert page.headers["Content-Type"] == "text/html; charset=UTF-8"
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    anchors = set(re.findall(r'<h\d id="([^"]+)"', page.text))
    links = set(re.findall(r'<a href="([^"]*)"', page.text))
    # A finding links to its cause, or to its kind where the cause is unknown, which that of a crash never is.
    kinds = {str(kind) for kind in Kind if kind not in (Kind.NONE, Kind.CRASHED)}
    assert kinds | {"held_by_others", "whole_array_copied", "dead-kernels"} <= anchors
    assert {link[1:] for link in links if not link.startswith("https:")} <= anchors
    assert "<table>" in page.text


def test_metrics_need_a_login_and_nothing_went_wrong_inside(server):
    assert server.get("metrics", headers={}, allow_redirects=False).status_code in (302, 403)
    assert "nbgpu could not" not in server.log
    assert "Uncaught exception" not in server.log
