"""The dashboard while brokers fail."""

import shutil
import signal

from e2e.gateway.http.browsing import brokers, go, leave_undecided, open_at, row_with, shows, wait_for_move
from playwright.sync_api import expect

from mqcluster import blocking


def test_the_page_goes_on_through_failovers_and_announces_them_everywhere(page, tmp_path):
    def leader():
        client.send("orders", b"x")
        return client.admin.status()[0].leader

    with brokers(tmp_path / "group", 3) as (group, client, links):
        first = leader()
        serving = next(address for address in links if address != first)
        page.goto(links[serving])
        expect(row_with(page, first)).to_contain_text("leader")
        go(page, "Search")
        group.kill(first)
        second = leader()
        shows(page, f"Broker {first} of broker group default is unreachable", f"changed from {first} to {second}")
        go(page, "Overview")
        expect(row_with(page, second)).to_contain_text("leader")
        shows(page, "2 messages")
        assert page.locator("path.line").count() > 0

        group.start(first)
        expect(row_with(page, first)).to_contain_text("follower")
        client.admin.transfer(serving)
        go(page, "Topics")
        shows(page, "orders")
        group.processes[serving].send_signal(signal.SIGSTOP)
        shows(page, "slow to answer. What is shown is from")  # which comes before the page gives the broker up
        expect(page.locator("#page")).to_have_class("stale")
        group.kill(serving)
        wait_for_move(page, links[serving])
        expect(page.get_by_role("row").last).to_contain_text("orders")

        serving = page.locator("#who span").inner_text()
        row_with(page, "orders").hover()
        group.kill(*set(group.processes) - {serving})
        shows(page, "has no leader", "A majority of the brokers")
        expect(row_with(page, "orders")).to_have_class("missing")  # and not struck out, as if it had been deleted
        go(page, "Overview")
        expect(page.get_by_role("heading", name="Broker group default")).to_contain_text("no leader")
        group.kill(serving)
        shows(page, "does not answer", "What is shown is from")


def test_an_action_without_a_majority_is_pending_and_then_done_or_unknown(page, tmp_path):
    def signal_others(number):
        for address in set(links) - {serving}:
            group.processes[address].send_signal(number)

    def roll_back_without_majority(transaction):
        row_with(page, transaction).get_by_role("button", name="Roll back").click()
        signal_others(signal.SIGSTOP)
        page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
        expect(notices).to_contain_text(f"pendingRolling back transaction {transaction}")

    notices = page.get_by_role("status")
    with brokers(tmp_path / "group", 3) as (group, client, links):
        first, second = (leave_undecided(client, "orders", b"half") for _ in range(2))
        serving = client.admin.status()[0].leader
        open_at(page, links[serving], "transactions")
        roll_back_without_majority(first)
        shows(page, "has no leader", "Nothing to show")
        assert "nothing was done" not in page.get_by_role("main").inner_text().lower()
        expect(notices).to_contain_text("pending")
        signal_others(signal.SIGCONT)
        expect(notices).to_contain_text(f"{first} of orders is rolled back")

        expect(page.get_by_role("alert")).to_be_empty()
        roll_back_without_majority(second)
        group.kill(serving)
        signal_others(signal.SIGCONT)
        wait_for_move(page, links[serving])
        shows(page, "has moved here", f"Broker {serving} of broker group default is unreachable")
        unknown = notices.locator("p").filter(has_text=f"transaction {second} of orders may or may not take effect")
        unknown.get_by_role("button", name="Dismiss").click()
        expect(unknown).to_have_count(0)


def test_a_page_does_not_wait_for_the_answer_to_the_one_before_it(page, alone):
    client, link = alone
    client.send("orders", b"x")
    page.add_init_script("AbortSignal.timeout = () => undefined")  # or the wait would end by itself
    page.route("**/api/find?*", lambda route: None)
    with page.expect_request("**/api/find?*"):
        open_at(page, link, "search?topic=orders&key=k")
    go(page, "Topics")
    shows(page, "1 topic in all")


def test_broker_groups_are_added_up_and_a_part_never_passes_for_the_whole(page, tmp_path):
    with blocking.embed_name_server(listen="127.0.0.1:0") as names:
        options = {"listen": "127.0.0.1:0", "namesrv": names}
        with blocking.embed(tmp_path / "east", broker_group="east", http="127.0.0.1:0", **options) as east:
            with blocking.embed(tmp_path / "west", broker_group="west", **options):
                page.goto(east.client.admin.dashboard_links()[east.address])
                shows(page, "Broker group east", "Broker group west")
                with blocking.connect(names) as client:
                    client.admin.create_topic("orders", 1)
                    client.admin.update_group("billing", topic="orders", tags="*")
                    for name, count in (("east", 12), ("west", 8)):
                        client.admin.create_topic(f"only-{name}", broker_group=name)
                        client.send_batch("orders", [b"x"] * count, broker_group=name)
                shows(page, "Topics320 messages", "Lag20")
            shows(page, "Figures are missing", "Lag≥ 12")
        # Now no server lists west, and a new page has never seen it.
        with blocking.embed(tmp_path / "east", listen=east.address, broker_group="east", http="127.0.0.1:0") as east:
            open_at(page, east.client.admin.dashboard_links()[east.address], "group?name=billing")
            shows(page, "no server lists it", "Lag≥ 12")
            go(page, "Topics")
            shows(page, "only-east")
    shutil.rmtree(tmp_path)
