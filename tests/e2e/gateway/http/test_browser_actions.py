"""An action reaches what the person aimed at, and nothing else."""

from e2e.gateway.http.browsing import (
    PHONE,
    bury,
    centre_of,
    go,
    leave_undecided,
    open_at,
    press,
    row_with,
    shows,
    watched_page,
)
from playwright.sync_api import expect


def test_a_double_click_redrives_one_letter(page, alone):
    client, link = alone
    client.send_batch("orders", [f"letter-{number}" for number in range(5)], queue=0)
    bury(client, "orders", "billing", 5)
    open_at(page, link, "letters?group=billing")
    for done, pause_ms in enumerate((120, 400)):
        place = centre_of(row_with(page, f"letter-{done}").get_by_role("button"))
        page.mouse.click(*place)
        page.wait_for_timeout(pause_ms)
        page.mouse.click(*place)
        expect(row_with(page, f"letter-{done}")).to_have_class("gone")
        page.mouse.click(*place)  # even one that comes after the list has heard
        page.mouse.move(0, 0)
        expect(row_with(page, f"letter-{done}")).to_have_count(0)
        assert len(client.admin.dead_letters("billing")) == 4 - done


def test_a_double_tap_redrives_one_letter(browser, alone):
    client, link = alone
    client.send_batch("orders", ["letter-0", "letter-1"], queue=0)
    bury(client, "orders", "billing", 2)
    with watched_page(browser, viewport=PHONE, has_touch=True, is_mobile=True) as page:
        open_at(page, link, "letters?group=billing")
        place = centre_of(row_with(page, "letter-0").get_by_role("button"))
        for _ in range(2):
            page.touchscreen.tap(*place)
            page.wait_for_timeout(400)
        shows(page, "Redrove")
        expect(page.get_by_role("status")).not_to_contain_text("pending")
    assert [letter.message.body for letter in client.admin.dead_letters("billing")] == [b"letter-1"]


def test_a_refusal_does_not_hide_that_an_earlier_attempt_may_take_effect(page, alone):
    client, link = alone
    transaction = leave_undecided(client, "orders", b"half")
    page.set_viewport_size(PHONE)
    open_at(page, link, "transactions")
    page.route("**/api/rollback?*", lambda route: route.abort())
    press(page, "Roll back", confirm=True)
    notices = page.get_by_role("status").locator(".badge")
    expect(notices).to_have_text(["unknown"])
    page.unroute_all()
    press(page, "Roll back")
    client.admin.commit_transaction(transaction)
    page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
    expect(notices).to_have_text(["refused", "unknown"])
    expect(notices.first).to_be_in_viewport()


def test_the_row_under_the_pointer_stays_and_its_dialog_says_what_it_is(page, alone):
    client, link = alone
    earlier = leave_undecided(client, "orders", "passing")
    stuck = leave_undecided(client, "payments", "stuck for good")
    leave_undecided(client, "orders", "bystander")
    open_at(page, link, "transactions")
    place = centre_of(row_with(page, stuck).get_by_role("button", name="Roll back"))
    page.mouse.move(*place)
    client.admin.commit_transaction(earlier)
    leave_undecided(client, "orders", "newcomer")
    shows(page, "newcomer")
    page.mouse.click(*place)
    for text in ("Roll back 1 transaction?", stuck, "payments", "checkout", "stuck for good"):
        expect(page.get_by_role("dialog")).to_contain_text(text)
    page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
    expect(page.get_by_role("status")).to_contain_text(f"{stuck} of payments is rolled back")
    assert [info.message.body for info in client.admin.transactions()] == [b"bystander", b"newcomer"]

    go(page, "Topics")
    go(page, "Transactions")
    press(page, "Commit")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert len(client.admin.transactions()) == 2


def test_a_redrive_keeps_to_its_row_s_member_and_topic(page, alone):
    def left(group):
        return [(letter.message.topic, letter.broadcast) for letter in client.admin.dead_letters(group)]

    client, link = alone
    client.send("prices", b"x")
    for member in ("cache-1", "cache-2"):
        bury(client, "prices", "caches", 1, broadcast=member)
    for topic, count in (("orders", 3), ("refunds", 1)):
        client.send_batch(topic, [b"x"] * count)
        bury(client, topic, "billing", count)
    open_at(page, link, "letters?group=caches")
    row_with(page, "cache-2").get_by_role("button").click()
    shows(page, "to member cache-2 of group caches.")
    assert left("caches") == [("prices", "cache-1")]

    go(page, "Dead letters")
    row_with(page, "orders").get_by_role("button").click()
    expect(page.get_by_role("dialog")).to_contain_text("Redrive 3 dead letters?GroupbillingTopicorders")
    page.get_by_role("dialog").get_by_role("button", name="Redrive all").click()
    shows(page, "Redrove 3 dead letters of orders")
    assert left("billing") == [("refunds", None)]


def test_a_delayed_message_is_cancelled_and_a_recurring_one_removed(page, alone):
    client, link = alone
    receipts = [client.send("mail", f"reminder {hours}.", delay=3600 * hours) for hours in range(52, 0, -1)]
    for name in ("backup", "report"):
        client.admin.add_schedule(name, "chores", b"go", cron="0 3 * * *", tz="Europe/Berlin")
    open_at(page, link, "timers")
    expect(page.locator(".clamp").first).to_have_text("reminder 1.")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".clamp")).to_have_text(["reminder 51.", "reminder 52."])
    press(page, "Cancel", confirm=True)
    shows(page, f"{receipts[1].id} of mail is cancelled")
    assert [client.admin.show_message(receipt.id).state for receipt in receipts[:2]] == ["scheduled", "cancelled"]

    page.get_by_role("link", name="Recurring").click()
    shows(page, "0 3 * * *", "Europe/Berlin")
    press(page, "Remove", confirm=True)
    shows(page, "backup is removed")
    assert [info.name for info in client.admin.schedules()] == ["report"]
