import pytest

from ostinato._cli.application import run_application
from tests.profiler.viewer.profiles import frame, hatchet, kernel, network, saved

AWKWARD = ["</script><img src=x onerror=\"document.title='ran'\">", "<!--<script>", "$script ${data}", "a &amp; 'b'"]


@pytest.fixture
def show(browser, tmp_path):
    """Opens a profile's page. It may load nothing else, and may report no error."""
    page, problems = browser.new_page(has_touch=True), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def open_page(data, *options):
        path = tmp_path / "page.html"
        assert run_application(["view", str(saved(tmp_path / "p.hatchet", data)), "--html", str(path), *options]) == 0
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not problems


def width(page, name):
    return page.locator("#flame").get_by_role("button", name=name, exact=True).bounding_box()["width"]


def test_frames_are_as_wide_as_their_time_and_a_click_narrows_the_page(show):
    page = show(network())
    assert width(page, "matmul_tanh") == pytest.approx(6 * width(page, "softmax"), 0.01)
    assert page.locator("#kernels tbody tr").count() == page.locator("circle").count() == 3
    page.get_by_role("button", name="second").click()
    assert width(page, "matmul") == pytest.approx(page.locator("#flame").bounding_box()["width"], 0.01)
    assert page.locator("#kernels tbody tr").count() == page.locator("circle").count() == 1
    page.locator("#flame .above").first.click()
    page.fill("#search", "SOFT")
    assert page.locator("#kernels tbody tr").count() == page.locator("circle:not(.faded)").count() == 1


def test_the_roofline_places_kernels_by_intensity_and_rate(show):
    page = show(network())
    points = page.locator("circle").evaluate_all("all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])")
    (x20, y2t), (x3, y1t), (_, y2g) = points
    assert x20 > x3
    assert (y2g - y2t) / (y1t - y2t) == pytest.approx(3 / 0.30103, 1e-3)
    assert "3.35 TB/s" in page.locator("#roofline").text_content()
    page.locator("circle").first.hover()
    assert "2 TFLOP/s" in page.inner_text("#tip")


def test_names_stay_text(show):
    frames = [frame(name, kernel(name, 5, operator=name, flops=1, bytes=1, **{name: 1})) for name in AWKWARD]
    page = show(hatchet(*frames, device={"name": AWKWARD[0]}))
    for row, name in zip(page.locator("#kernels tbody tr").all(), AWKWARD, strict=True):
        row.hover()
        assert name in row.inner_text() and name in page.inner_text("#tip") and name in page.inner_text("#flame")
    assert (page.locator("img").count(), page.title(), page.inner_text("#devices")) == (0, "p", AWKWARD[0])


def test_a_baseline_shows_changes(show, tmp_path):
    page = show(network(), "--baseline", str(saved(tmp_path / "old.hatchet", network(first=9000, count=4))))
    assert "matmul_tanh" in (first := page.locator("#kernels tbody tr").first.inner_text())
    assert "-3 µs" in first and "-33.3%" in first and "(-23.1%)" in page.inner_text("#totals")


def test_a_profile_without_operations_has_no_roofline(show):
    assert "No kernel" in show(hatchet(kernel("copy", 5))).inner_text("#verdict")


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_each_kernel_has_a_verdict_if_the_peaks_are_known(show):
    page = show(network(), "--peak-flops=4e12", "--peak-bandwidth=4e11")
    assert page.locator("td:last-child").all_inner_texts() == ["arithmetic 50%", "memory 75%", "memory 2%"]
    assert "arithmetic take 60.0%" in page.inner_text("#verdict")
    page = show([network()[0], {"CPU": {"0": {"name": "WebAssembly"}}}])
    assert "--peak-flops" in page.inner_text("#verdict") and "Bound" not in page.inner_text("thead")
    assert (page.locator("circle").count(), page.locator(".roof").count()) == (3, 0)


def test_the_keyboard_reaches_every_view_and_keeps_its_place(show):
    page = show(network())
    press(page, "Tab", "Tab", "ArrowDown", "ArrowRight")
    assert focused(page) == "second" and "30 µs" in page.inner_text("#details")
    press(page, "Enter")
    assert (focused(page), page.locator("tbody tr").count()) == ("second", 1)
    press(page, "ArrowUp", "Enter")
    assert focused(page).startswith("all") and page.locator("tbody tr").count() == 3
    press(page, "Tab", "End")
    assert focused(page).startswith("softmax") and "Softmax" in page.inner_text("#details")
    page.set_viewport_size({"width": 700, "height": 600})
    page.wait_for_function("document.querySelector('.roof').getBBox().width > 550")
    assert focused(page).startswith("softmax") and page.is_visible("#details")
    press(page, "Escape")
    assert not page.is_visible("#details")
    press(page, "Tab", "Enter")
    assert focused(page) == "Share" and page.locator("tbody tr").first.inner_text().startswith("softmax")
    press(page, *["Tab"] * 6, "ArrowDown")
    assert page.inner_text("#details strong") == "matmul"


def test_a_finger_gets_details_in_a_narrow_window(show):
    page = show(network())
    page.set_viewport_size({"width": 375, "height": 667})
    page.locator("tbody tr").last.tap()
    assert page.inner_text("#details strong") == "softmax"
    page.tap("#close")
    assert not page.is_visible("#details")
    page.locator("circle").first.scroll_into_view_if_needed()
    dot = page.locator("circle").first.bounding_box()
    page.touchscreen.tap(dot["x"] + dot["width"] + 8, dot["y"] + dot["height"] / 2)
    assert page.inner_text("#details strong") == "matmul_tanh"
    page.get_by_role("button", name="second").tap()
    assert page.inner_text("#details strong") == "second" and page.locator("tbody tr").count() == 1
    box = page.locator("#details").bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= 375
    assert page.evaluate("[...document.querySelectorAll('html, .scroll')].every((x) => x.scrollWidth <= x.clientWidth)")


def test_long_paths_show_where_they_differ(show):
    names = [f"{'model/decoder/' * 12}layer.{number}" for number in range(4)]
    page = show(hatchet(*(frame(name, kernel("k", 5)) for name in names)))
    whole = "(all) => all.filter((x) => x.scrollWidth <= x.clientWidth).map((x) => x.innerText)"
    assert page.locator("td .muted").evaluate_all(whole) == names
    labels = page.locator("#flame button").evaluate_all(whole)
    assert all(any(label.endswith(f"layer.{number}") for label in labels) for number in range(4))


@pytest.mark.parametrize("text", ["all / a / b", "a/b/fused", "/net/Gelu", "arithmetic"])
def test_search_finds_labels_and_fused_nodes_and_faded_dots_take_no_hover(show, text):
    found = kernel("fused", 50, flops=10**9, bytes=1000, fuses="/net/Add, /net/Gelu")
    twin = kernel("twin", 49, flops=10**9, bytes=1000)
    page = show(hatchet(frame("a", frame("b", found), twin)))
    page.fill("#search", text)
    rows = page.locator("tbody tr").all_inner_texts()
    assert len(rows) == 1 + (text == "arithmetic") and ("fuses /net/Gelu" in rows[0]) == ("Gelu" in text)
    if len(rows) == 1:
        page.locator("circle.faded").hover(force=True)
        assert page.inner_text("#tip strong") == "fused"


def test_large_changes_have_colours_of_their_own(show, tmp_path):
    before = hatchet(*(kernel(f"k{factor}", 100) for factor in (2, 4, 16)))
    after = hatchet(*(kernel(f"k{factor}", 100 * factor) for factor in (1, 2, 4, 16)))
    page = show(after, "--baseline", str(saved(tmp_path / "old.hatchet", before)))
    assert len(set(page.locator("td .swatch").evaluate_all("(all) => all.map((x) => x.style.background)"))) == 4
    assert set(page.locator("td:nth-child(3)").all_inner_texts()) == {"+100%", "+300%", "+1,500%", "new"}
