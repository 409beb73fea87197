import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dumps import call, write_dump
from tests.service.servers import csv_rows, negations, serving, without_mindspore, zipped

MARKUP = "<img src=x onerror=alert(1)>"
DROP = """([name, text]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([text], name));
  document.querySelector("h1").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""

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


def test_from_a_dump_to_its_report_and_csv(server, page, tmp_path):
    values = np.arange(1, 7, dtype=np.float32)
    write_dump(tmp_path, call("Mint.neg.0", [values], [values]), call("Mint.abs.0", [values], [values]))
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

    page.once("dialog", lambda dialog: dialog.accept())
    row.get_by_text("Delete").click()
    expect(page.get_by_text("No jobs yet")).to_be_visible()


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


def test_with_a_token(page, tmp_path):
    with serving(tmp_path / "data", APICHECK_TOKEN="sesame", **without_mindspore(tmp_path)) as server:
        for method, path in (("GET", "/jobs"), ("POST", "/jobs"), ("GET", "/metrics"), ("GET", "/jobs/a/result.csv")):
            for header in ("", "Bearer wrong", "Basic sesame"):
                assert server.request(method, path, headers={"Authorization": header}).status_code == 401
        assert server.get("/health").json()["status"] == "ok"
        assert server.get("/jobs", headers={"Authorization": "Bearer sesame", "Host": "npu-7"}).json() == []

        page.goto(server.url)
        page.fill("[name=token]", "sesame")
        page.get_by_role("button", name="Sign in").click()
        page.evaluate(DROP, ["dump.json", negations(tmp_path, 2).read_text()])
        page.get_by_role("button", name="Start").click()
        with page.expect_download() as download:
            page.get_by_text("result.csv").click(timeout=60_000)
        assert len(csv_rows(download.value.path().read_bytes())) == 2
