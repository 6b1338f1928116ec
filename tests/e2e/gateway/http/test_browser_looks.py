"""Every page can be read and used, on a laptop and on a phone, in light and in dark."""

import pytest
from e2e.gateway.http.browsing import LAPTOP, PHONE, bury, leave_undecided, open_at, shows

# What reaches past the right edge of the window.
OFF_SCREEN = """() => [...document.querySelectorAll("main :is(td, button, input, a)")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth).map((element) => element.textContent)"""
# The lowest contrast of any text against the nearest background behind it, by WCAG 2's formula.
LOWEST_CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const pixel = (colour) => {
        canvas.reset();
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data];
    };
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const light = (rgb) => [0.2126, 0.7152, 0.0722].reduce((sum, share, i) => sum + share * linear(rgb[i] / 255), 0.05);
    const behind = (element) => {
        const colour = pixel(getComputedStyle(element).backgroundColor);
        return colour[3] ? colour : behind(element.parentElement);
    };
    const contrast = (element) => {
        const lights = [pixel(getComputedStyle(element).color), behind(element)].map(light);
        return Math.max(...lights) / Math.min(...lights);
    };
    const hasText = (element) => [...element.childNodes].some((node) => node instanceof Text && node.data.trim());
    return Math.min(...[...document.querySelectorAll("body :not(noscript, svg *)")].filter(hasText).map(contrast));
}"""


@pytest.fixture
def worker(alone):
    """A member of the group `workers`, which holds a job."""
    client, _ = alone
    client.send("jobs", b"x")
    with client.subscribe("jobs", group="workers") as jobs:
        yield next(jobs)


def test_nothing_is_off_screen_and_all_text_has_enough_contrast(page, alone, worker):
    client, link = alone
    topic = "orders." + "a-rather-long-name." * 4 + "eu"
    letter = client.send(topic, b"x" * 200, keys=["k"]).id
    bury(client, topic, "billing", 1)
    client.send(topic, b"later", keys=["k"], delay=3600)
    client.admin.add_schedule("nightly", topic, b"go", cron="0 3 * * *")
    leave_undecided(client, topic, b"half")
    open_at(page, link, "")
    for address, text in {
        "": "longest stuck",
        "topics": "Messages ever",
        f"topic?name={topic}": "Next offset",
        f"newest?name={topic}": "xxx",
        "groups": "billing",
        "group?name=billing": "Retries",
        "held?group=workers": "Held for",
        "timers": "later",
        "levels": "Level 18",
        "recurring": "nightly",
        "transactions": "half",
        "dead-letters": "Inspect",
        "letters?group=billing": "it broke",
        f"search?topic={topic}&key=k": "scheduled",
        f"message?id={letter}": "Body",
    }.items():
        page.goto(f"{link.partition('#')[0]}#/{address}")
        shows(page, text)
        for size, scheme in ((PHONE, "dark"), (LAPTOP, "light")):
            page.set_viewport_size(size)
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(OFF_SCREEN) == [], (address, size)
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5, (address, scheme)
