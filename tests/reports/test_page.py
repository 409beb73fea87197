from contextlib import contextmanager
from dataclasses import replace

from playwright.sync_api import expect

from checker.dump.model import Site
from checker.records import ErrorPicture, Row
from checker.reports.files import write_reports
from tests.reports.runs import row, run

PICTURE = ErrorPicture([[0.0, 0.5], [8.0, float("inf")]], [1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 1])


@contextmanager
def opened(browser, finished):
    """The page, which must raise no error and load nothing else."""
    write_reports(finished)
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((finished.folder / "report.html").as_uri())
    yield page
    page.close()
    assert (len(requests), errors) == (1, [])


def test_a_large_run_can_be_searched_and_filtered(browser, tmp_path):
    passed = row("Mint.add.0")
    rows = [Row(f"Mint.add.{n}", passed.api, passed.result, passed.name) for n in range(100_000)]
    rows += [row("Mint.exp.0", "pass", "error", cause="constant scale", picture=PICTURE), row("Mint.log.0", "warning")]
    with opened(browser, run(tmp_path, *rows, row("Mint.sin.0", "SKIP"))) as page:
        assert page.inner_text("#count-pass") == "100,000"
        assert page.locator("*").count() < 2000
        assert page.locator(".group summary b").all_inner_texts() == ["Mint.exp", "Mint.log"]
        pixels = page.evaluate("[...document.querySelector('canvas').getContext('2d').getImageData(0, 0, 2, 2).data]")
        assert len({tuple(pixels[start : start + 3]) for start in range(0, 16, 4)}) == 4

        page.click("#next")
        assert page.inner_text("#shown") == "101 to 200 of 100,003"
        for query, status, expected in [
            ("ADD.99999", "", ["Mint.add.99999"]),
            ("", "SKIP", ["Mint.sin.0"]),
            ("exp", "pass", []),
            ("constant scale", "", ["Mint.exp.0"]),
        ]:
            page.fill("#search", query)
            page.select_option("#status", status)
            assert page.locator("#calls td:first-child").all_inner_texts() == expected
        assert page.locator(".group summary b").all_inner_texts() == ["Mint.exp"]


def test_text_from_a_dump_stays_text(browser, tmp_path):
    text = "</script><!--<img src=x onerror=alert(1)>"
    bad = replace(row(text + ".0", "error", message=text, cause=text), site=Site(text, 1, code=text))
    with opened(browser, replace(run(tmp_path, bad, row(text + "x.0", "SKIP")), dump=text)) as page:
        assert page.locator("img").count() == 0
        assert page.locator("#calls td").first.inner_text() == text + ".0"


def test_a_table_of_the_findings_comes_first_and_leads_to_each(browser, tmp_path):
    rows = [row(f"Mint.f{n}.0", "warning") for n in range(60)]
    rows += [row("Mint.exp.0", "pass", "error", cause="constant scale"), row("Mint.exp.1")]
    with opened(browser, run(tmp_path, *rows)) as page:
        page.set_viewport_size({"width": 360, "height": 700})
        table = page.locator("table").first
        first = table.locator("tbody tr").first.locator("td")
        assert first.all_inner_texts() == ["error", "Mint.exp", "1 of 2 calls", "backward", "constant scale"]
        expect(first.last).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.fill("#search", "exp")
        page.get_by_role("button", name="Show all 61 APIs").click()
        table.get_by_role("button", name="Mint.f59").click()
        expect(page.get_by_text("Mint.f59.0").first).to_be_in_viewport()


def test_search_finds_what_is_shown_and_filters_agree_with_the_tiles(browser, tmp_path):
    eigh = row("Mint.eigh.0", "warning", "error")
    eigh.result.signature = "float32[2, 2], hermitian=True"
    eigh.result.forward.scores[0].metrics.max_relative_error = 0.0
    with opened(
        browser, run(tmp_path, eigh, row("Mint.log.0", "warning"), row("Tensor.sin.0", "pass", "SKIP"))
    ) as page:
        calls = page.locator("#calls td:first-child")
        assert "Max rel. error\tnone: 0 was expected" in page.inner_text("#findings")
        for query, expected in {"hermitian": 1, "float32": 1, "bfloat16": 2, "Mint.*": 2, "mint*log": 1}.items():
            page.fill("#search", query)
            assert (page.locator(".group").count(), calls.count()) == (expected, expected), query
        page.fill("#search", "backward")
        assert page.locator(".group summary b").all_inner_texts() == ["Mint.eigh"]
        page.fill("#search", "")
        for status in ("error", "warning", "pass", "SKIP"):
            page.select_option("#status", status)
            assert calls.count() == int(page.inner_text(f"#count-{status}"))


def test_the_filters_still_hold_after_back(browser, tmp_path):
    write_reports(run(tmp_path, row("Mint.exp.0", "error"), row("Mint.log.0", "error")))
    with browser.new_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        page.fill("#search", "log")
        page.goto((tmp_path / "junit.xml").as_uri())
        page.go_back()
        expect(page.locator(".group summary b")).to_have_text(["Mint.log"])
