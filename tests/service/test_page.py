import json
import os
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dumps import call, write_dump
from tests.processes import until
from tests.service.servers import csv_rows, negations, serving, without_mindspore, zipped

MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"width": 360, "height": 700}
VALUES = np.arange(1, 7, dtype=np.float32)

expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    """It must raise no error, break no content policy and ask nothing of the internet."""
    context, problems = browser.new_context(), []
    context.route(
        lambda url: "//127.0.0.1:" not in url, lambda route: (problems.append(route.request.url), route.abort())
    )
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    yield context.new_page()
    context.close()
    assert problems == []


def drop(page, *paths):
    """As from a file manager, so that folders work too."""
    page.locator("h1").scroll_into_view_if_needed()
    session, box = page.context.new_cdp_session(page), page.locator("h1").bounding_box()
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 5, "y": box["y"] + 5, "data": data})


def start(page):
    page.get_by_role("button", name="Start").click()
    return page.locator("#jobs tbody tr").first


def fits_the_screen(page):
    boxes = "[document.documentElement, ...document.querySelectorAll('.card')]"
    return page.evaluate(f"{boxes}.every(box => box.scrollWidth <= box.clientWidth)")


def test_from_a_dump_to_its_report_and_csv(server, page, tmp_path):
    write_dump(tmp_path, call("Mint.neg.0", [VALUES], [VALUES]), call("Mint.abs.0", [VALUES], [VALUES]))
    archive = zipped({str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*.*")})
    page.goto(server.url)
    page.set_input_files("[name=file]", {"name": "step.zip", "mimeType": "application/zip", "buffer": archive})
    page.click("summary")
    page.fill("[name=exclude]", f"abs {MARKUP}")
    page.get_by_role("button", name="Start").click()
    row = page.locator("#jobs tbody tr")
    expect(row).to_contain_text("1 error")
    expect(row).to_contain_text("exclude=abs,<img")

    with page.expect_download() as download:
        row.get_by_text("result.csv").click()
    assert [cells[1] for cells in csv_rows(download.value.path().read_bytes())] == ["error", "SKIP"]
    with page.context.expect_page() as opened:
        row.get_by_text("report.html").click()
    expect(opened.value.locator("body")).to_contain_text("Mint.abs.0")  # the report's script draws this row

    questions, job_id = [], row.get_attribute("id")
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))
    row.get_by_text("Delete").click()
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert "step.zip" in questions[0] and job_id in questions[0]
    opened.value.reload()
    expect(opened.value.locator("h1")).to_have_text("There is no such job")


@pytest.mark.parametrize("way", ["drop", "drop its parts", "choose"])
def test_a_folder_is_uploaded_whole(server, page, tmp_path, way):
    folder = tmp_path / ("训练" * 30) / "step0"
    for rank in ("rank0", "rank1"):
        write_dump(folder / rank, *(call(f"Mint.neg.{n}", [VALUES], [-VALUES]) for n in range(60)))
    page.goto(server.url)
    if way == "choose":
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Choose a folder").click()
        chooser.value.set_files(folder.parent)
    else:
        drop(page, *([folder.parent] if way == "drop" else folder.iterdir()))
    expect(page.locator(".drop b").first).to_contain_text(re.compile("训练|rank"))
    expect(start(page)).to_contain_text("No errors in 120 judged calls.")


def test_outcomes_that_are_not_clean_are_not_green(server, page, tmp_path):
    x = np.linspace(0.1, 2, 4096, dtype=np.float32)
    rough = np.tanh(x) * np.random.default_rng(0).uniform(1 - 3e-6, 1 + 3e-6, x.shape).astype(np.float32)
    dump = write_dump(
        tmp_path, call("Mint.tanh.0", [x], [rough]), *(call(f"Mint.{f}.0", [x], [x]) for f in ("abs", "relu"))
    )
    page.set_viewport_size(PHONE)
    page.goto(server.url)
    page.click("summary")
    for patterns, source, headline, verdict in [
        ("tanh", tmp_path, "Found warnings", "fail only with the option “strict”"),
        ("abs, relu", tmp_path, "Nothing found", "No errors in 2 judged calls."),
        ("abs rleu", tmp_path, "A pattern matches no call", "No call matches 'rleu'."),
        ("", dump, "No verdict", "the tensor files of 3 calls are missing"),
    ]:
        page.fill("[name=include]", patterns)
        drop(page, source)
        expect(page.locator(".drop b").first).to_have_text(source.name)
        row = start(page)
        expect(row).to_contain_text(verdict)
        expect(row.locator(".outcome b")).to_have_text(headline)
        expect(row.locator(".outcome b")).to_have_class("pass" if headline == "Nothing found" else "warning")
        expect(page.locator("summary")).to_have_text(f"More options include={patterns}" if patterns else "More options")
    expect(row).to_contain_text("No call was judged")
    assert "--" not in page.inner_text("#jobs")
    assert fits_the_screen(page)
    page.goto(f"{server.url}/{row.get_by_text('report.html').get_attribute('href')}")
    assert "--" not in page.inner_text("main")


def test_a_wrong_choice_is_explained_in_the_pages_words(server, page, tmp_path):
    empty, dump = tmp_path / "empty.json", negations(tmp_path, 1)
    empty.touch()
    page.goto(server.url)
    problem = page.locator("#problem")
    page.set_input_files("[name=file]", empty)
    start(page)
    expect(problem).to_have_text("empty.json is empty.")
    drop(page, empty, dump)
    expect(problem).to_contain_text("You dropped 2 files")
    page.set_input_files("[name=file]", dump)
    page.select_option("[name=kind]", "compare")
    start(page)
    expect(problem).to_have_text("Choose the golden dump first.")
    page.select_option("[name=kind]", "check")
    page.fill("[name=device]", "tpu")
    start(page)
    expect(problem).to_contain_text("not 'tpu'")
    page.fill("[name=device]", "")
    os.utime(negations(tmp_path, 2), (1, 1))
    start(page)
    expect(problem).to_contain_text("dump.json has changed or moved since you chose it")
    page.set_input_files("[name=file]", dump)
    page.fill("[name=label]", "second try")
    expect(start(page)).to_contain_text(re.compile("second try.*2 pass"))


def test_an_upload_can_be_stopped_and_leaves_a_later_choice_alone(server, page, tmp_path):
    held = []
    page.route("**/jobs?kind=*", lambda route: held.append(route))
    page.goto(server.url)
    page.set_input_files(
        "[name=file]", {"name": "first.json", "mimeType": "", "buffer": negations(tmp_path, 1).read_bytes()}
    )
    start(page)
    page.get_by_role("button", name="Stop the upload").click()
    expect(page.locator("#problem")).to_have_text("The upload was stopped.")
    with page.expect_request("**/jobs?kind=*"):
        start(page)
    page.set_input_files("[name=file]", tmp_path / "dump.json")
    until(lambda: page.title() and len(held) == 2)
    held[-1].continue_()
    expect(page.locator("#jobs tbody tr")).to_contain_text("first.json")
    expect(page.locator(".drop b").first).to_have_text("dump.json")


def test_a_comparison_takes_its_own_options_and_not_those_of_a_check(server, page, tmp_path):
    page.goto(server.url)
    page.click("summary")
    page.fill("[name=seed]", "3")
    page.select_option("[name=kind]", "compare")
    for field in ("file", "golden"):
        page.set_input_files(f"[name={field}]", negations(tmp_path, 1))
    page.select_option("[name=level]", "L1")
    page.fill("[name=map]", "neg = neg, a=b")
    page.fill("[name=tolerance]", "0.003")
    expect(page.locator("summary")).not_to_contain_text("seed")
    with page.expect_response(lambda response: response.request.method == "POST") as posted:
        start(page)
    assert posted.value.json()["options"] == {"level": "L1", "map": ["neg=neg", "a=b"], "tolerance": 0.003}


def test_the_list_and_the_form_keep_their_place(server, page):
    job = {"state": "running", "kind": "check", "dumps": ["d"], "options": {}, "created": "2026-01-01T00:00:00Z"}
    jobs = [{**job, "id": f"job{n}", "progress": {"done": 7, "total": 7}} for n in range(26)]

    def list_jobs(route):
        route.fulfill(body=json.dumps(jobs[int(route.request.url.rpartition("=")[2]) :]))

    page.route("**/jobs?limit=*", list_jobs)
    page.goto(server.url)
    page.click("#older")
    expect(page.locator("#jobs tbody tr")).to_contain_text(["7 of 7 calls judged; writing scripts"])
    expect(page.locator("#job25")).to_be_visible()
    jobs.pop()
    expect(page.locator("#jobs tbody tr")).to_have_count(25)

    page.select_option("[name=standard]", "L1")
    expect(page.locator("#meaning")).to_contain_text("5 times")
    page.select_option("[name=kind]", "compare")
    page.goto(f"{server.url}/health")
    page.go_back()
    expect(page.get_by_text("Drop the golden dump here")).to_be_visible()


def test_refusals_progress_and_cancelling(server, page, huge):
    page.goto(server.url)
    page.get_by_label("Path of a dump").fill(MARKUP)
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#problem")).to_contain_text(MARKUP)
    page.get_by_label("Path of a dump").fill("huge")
    page.click("summary")
    page.check("[name=merge]")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#jobs")).to_contain_text("of 20000 calls")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#jobs")).to_contain_text("cancelled")


def test_the_api_docs_work_offline(server, page):
    page.goto(f"{server.url}/docs")
    expect(page.locator(".opblock-summary-path").first).to_contain_text("/jobs")
    assert server.get("/openapi.json").json()["paths"]["/metrics"]["get"]["security"] == [{"HTTPBearer": []}]


def test_with_a_token(page, tmp_path):
    with serving(tmp_path / "data", APICHECK_TOKEN="sesame", **without_mindspore(tmp_path)) as server:
        for method, path in (("GET", "/jobs"), ("POST", "/jobs"), ("GET", "/metrics"), ("GET", "/jobs/a/result.csv")):
            for header in ("", "Bearer wrong", "Basic sesame"):
                assert server.request(method, path, headers={"Authorization": header}).status_code == 401
        assert server.get("/health").json()["status"] == "ok"
        assert server.get("/jobs", headers={"Authorization": "Bearer sesame", "Host": "npu-7"}).json() == []

        page.set_viewport_size(PHONE)
        page.goto(server.url)
        expect(page.locator("#login")).to_contain_text("APICHECK_TOKEN")
        page.fill("[name=token]", "wrong")
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("That token is wrong.")).to_be_in_viewport()
        expect(page.get_by_text("No jobs yet")).to_be_hidden()
        assert fits_the_screen(page)
        page.fill("[name=token]", "sesame")
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("No jobs yet")).to_be_visible()
        expect(page.get_by_text("That token is wrong.")).to_be_hidden()
        page.set_input_files("[name=file]", negations(tmp_path, 2))
        page.get_by_role("button", name="Start").click()
        with page.expect_download() as download:
            page.get_by_text("result.csv").click(timeout=60_000)
        assert len(csv_rows(download.value.path().read_bytes())) == 2
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("#login")).to_be_visible()
