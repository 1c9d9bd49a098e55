"""The page in Chromium, which is found on the PATH."""

import os
import shutil

import pytest

from dino_extend.data.decisions import read_decisions
from dino_extend.reviewing.page import MAX_SUSPECTS, render_page
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, found, image_set, noise_image
from tests.reviewing.samples import contents_of

pytestmark = pytest.mark.slow

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 360, "height": 740}
ODD_CLASSES = ["</script><img src=x onerror=alert(1)>", "__proto__", "\u732b \"&amp;' {{7*7}} " + "long" * 40]
ODD_FILES = ["<b>&lt;'\"#?%20 \u0645\u0631\u062d\u0628\u0627.png", os.fsdecode(b"caf\xe9.png"), "x" * 200 + ".png"]
TABS = ("mistakes", "suspects", "pool")


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("there is no Chromium on the PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*flags, "--disable-sync"])


@pytest.fixture
def visit(browser, tmp_path):
    """No page may raise an error, open a dialog or ask for another file."""
    problems, contexts = [], []

    def open_page(contents, viewport=LAPTOP):
        exported = [f"export/images/{rank}.png" for rank in range(len(contents.to_label))]
        file = tmp_path / "review.html"
        file.write_text(render_page(contents, exported, "out/decisions.json", "dino-extend add <m>"), "utf-8")
        contexts.append(browser.new_context(viewport=viewport, has_touch=viewport is PHONE))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.add_init_script("delete window.showSaveFilePicker")  # its dialog is the system's
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "beforeunload" else problems.append(dialog))
        page.on("request", lambda ask: ask.url.startswith((file.as_uri(), "data:", "blob:")) or problems.append(ask))
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


def small(folder, classes=("cat", "dog", "fox"), files=("a.png", "b.png", "c.png")):
    """Its suspects are a misplaced cat, a cat that is a fox, a missing dog, and a faint missing cat."""
    paths, pool = (
        [noise_image(folder / part / name, seed=seed + len(part)) for seed, name in enumerate(files)]
        for part in ("labelled", "pool")
    )
    images = image_set([[(0, LEFT)], [(0, (42, 10, 62, 30)), (1, LEFT), (2, (70, 40, 90, 60))], [(0, RIGHT)]], 3, paths)
    detections = [
        found((0, LEFT, 0.9), (1, RIGHT, 0.99), (0, MIDDLE, 0.55)),
        found((0, MIDDLE, 0.85), (1, LEFT, 0.9), (2, (70, 40, 90, 60), 0.9)),
        found((2, RIGHT, 0.6)),
    ]
    proposals = [
        found((0, LEFT, 0.9), (1, MIDDLE, 0.7), (0, RIGHT, 0.3)),
        found((2, LEFT, 0.8), (2, RIGHT, 0.6)),
        found(),
    ]
    return contents_of(images, detections, list(classes), dict(zip(pool, proposals, strict=True)))


def show(page, tab):
    page.click(f"[data-tab={tab}]")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def titles(page):
    return page.locator(".item figcaption b").all_text_contents()


def saved(page):
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.suggested_filename == "decisions.json"
    return read_decisions(download.value.path())


def answers(image):
    return [(one.proposal.name, one.proposal.box, one.accepted) for one in image.decisions]


def test_keys_decide_on_suspects_and_the_file_has_the_decisions(visit, tmp_path):
    contents = small(tmp_path)
    page = visit(contents)
    show(page, "suspects")
    assert titles(page) == ["Move this cat?", "Rename cat to fox?", "Add this dog?"]
    press(page, "a", "u", "r", "Control+a", "ArrowRight", "a")
    first, second = sorted(saved(page).images, key=lambda image: image.image)
    assert (first.sha256, answers(first), first.decisions[0].label) == (
        contents.digests[0],
        [("dog", RIGHT, True)],
        None,
    )
    assert (answers(second), second.decisions[0].label.box) == ([("cat", MIDDLE, False)], (42, 10, 62, 30))
    assert page.text_content("#saved pre") == "dino-extend add <m>"


def test_the_class_and_the_threshold_choose_what_is_shown(visit, tmp_path):
    page = visit(small(tmp_path))
    show(page, "suspects")
    page.select_option("#class", "cat")
    page.fill("#threshold", "0.25")
    assert titles(page) == ["Move this cat?", "Rename cat to fox?", "Add this cat?"]
    show(page, "pool")
    assert (titles(page), page.locator(".whole .box").count()) == (["cat, 0.90"], 2)  # the dog's box stays
    page.fill("#threshold", "0.25")
    assert page.locator(".whole .box").count() == 3
    show(page, "mistakes")
    page.click("[data-kind=confused]")
    assert titles(page) == ["cat as fox, scoring 0.60"]


def test_a_complete_image_keeps_the_boxes_that_were_left_open(visit, tmp_path):
    page = visit(small(tmp_path))
    show(page, "pool")
    press(page, "a", "c", "Shift+A", "n", "c")
    page.fill("#threshold", "0.1")
    images = saved(page).images
    assert [(image.complete, image.exported) for image in images] == [
        (complete, f"export/images/{rank}.png") for rank, complete in enumerate([True, False, True])
    ]
    assert list(map(answers, images)) == [
        [("cat", LEFT, True), ("dog", MIDDLE, None)],
        [("fox", LEFT, True), ("fox", RIGHT, True)],
        [],
    ]


def test_decisions_outlive_a_reload(visit, tmp_path):
    page = visit(small(tmp_path))
    show(page, "suspects")
    press(page, "r")
    page.reload()
    show(page, "suspects")
    press(page, "a")
    assert [one.accepted for image in saved(page).images for one in image.decisions] == [False, True]


def test_a_phone_decides_by_touch_and_boxes_lie_on_their_objects(visit, tmp_path):
    page = visit(small(tmp_path), PHONE)
    page.tap("[data-tab=pool]")
    image, box = (page.locator(f".whole {part}").first.bounding_box() for part in ("img", "[title^=dog]"))
    corners = (box["x"] - image["x"], box["y"] - image["y"], box["width"], box["height"])
    assert [96 * side / image["width"] for side in corners] == pytest.approx([30, 10, 20, 20], abs=0.3)
    page.tap(".whole [title^=dog]")
    page.locator(".reject").first.tap()
    assert answers(saved(page).images[0]) == [("dog", MIDDLE, False)]


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_odd_names_stay_text_and_fit_the_screen(visit, tmp_path, viewport):
    page = visit(small(tmp_path, ODD_CLASSES, ODD_FILES), viewport)
    assert page.locator("#class option").all_text_contents()[1:] == ODD_CLASSES
    for tab in TABS:
        show(page, tab)
        assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
        assert page.locator("img:not([src^='data:']), small *").count() == 0
    assert page.locator("small[title]").all_text_contents() == [ODD_FILES[0], "caf\ufffd.png", ODD_FILES[2]]
    press(page, "a", "a")
    assert [name for name, *_ in answers(saved(page).images[0])] == ODD_CLASSES[:2]


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_of_5000_images_the_worst_are_shown_and_a_rare_class_keeps_its_place(visit, tmp_path, viewport):
    paths = [tmp_path / f"{number}.png" for number in range(5000)]
    for path in paths:
        path.hardlink_to(paths[0]) if path != paths[0] else noise_image(path)
    detections = [found((0, LEFT, 0.9), (0, RIGHT, 0.99 - number / 20_000)) for number in range(4999)]
    images = image_set([[(0, LEFT)]] * 5000, 2, paths)
    page = visit(
        contents_of(images, [*detections, found((0, LEFT, 0.9), (1, RIGHT, 0.72))], ["cat", "dog"], {}), viewport
    )
    show(page, "suspects")
    assert titles(page) == ["Add this cat?"] * (MAX_SUSPECTS - 1) + ["Add this dog?"]
    assert "the first 600 of 5,000" in page.text_content("#suspects")
    press(page, *"a" * 20)
    assert page.locator(".current small").get_attribute("title") == str(paths[20])
    assert 0 < page.locator(".current").bounding_box()["y"] < viewport["height"]
    assert page.text_content("#save") == "Save 20"
