"""An id is never given to a second message, though `restore` and `recover` cut the log back."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_all

import mqcluster
from mqcluster.cluster.recovery.restore import restore
from mqcluster.protocol.ids import format_id, is_in_group, parse_id
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.new_ids import successor_id


async def send_orders(client, word):
    receipts = await client.send_batch("orders", [f"{word} {number}" for number in range(500)], queue=0)
    return {receipt.id: f"{word} {number}".encode() for number, receipt in enumerate(receipts)}


async def test_restored_groups_keep_the_old_ids_and_give_out_only_new_ones(tmp_path):
    (address,) = free_addresses(1)
    kept, lost = {}, {}
    for generation in range(3):
        async with mqcluster.embed(tmp_path / str(generation), listen=address) as broker:
            client = broker.client
            fresh = await send_orders(client, f"kept {generation}")
            assert not fresh.keys() & (kept.keys() | lost.keys())
            kept |= fresh
            assert {message.id: message.body for message in await read_all(client, "orders")} == kept
            for message_id in list(kept)[::250]:
                assert (await client.admin.show_message(message_id)).message.body == kept[message_id]
            for message_id in list(lost)[::250]:
                with pytest.raises(mqcluster.NotFound, match="restored"):
                    await client.admin.show_message(message_id)
            await client.admin.backup(path := tmp_path / f"{generation}.backup")
            lost |= await send_orders(client, f"lost {generation}")
        with path.open("rb") as file:
            restore(file, tmp_path / str(generation + 1), address, lambda *_: None)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=6), st.integers(0, 1000))
def test_a_position_keeps_its_id_only_if_every_cut_kept_it(cuts, position):
    group_id = "ab" * 16
    seen = {format_id(group_id, position)}
    for kept_until in cuts:
        before, group_id = format_id(group_id, position), successor_id(group_id, kept_until)
        after = format_id(group_id, position)
        assert after == before if position < kept_until else after not in seen
        assert parse_id(group_id, after) == position
        seen.add(after)
        assert {each for each in seen if is_in_group(group_id, each)} == {after}


def test_a_long_line_of_restores_keeps_the_id_short():
    group_id = "ab" * 16
    for kept_until in range(2**62, 2**62 + 300):
        group_id = successor_id(group_id, kept_until)
    assert len(group_id) < 3000
