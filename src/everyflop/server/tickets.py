"""`kv_transfer_params`: a prefill server's signed word on where a prompt's pages wait.

They pass through routers and clients. So a decode server reads only the ticket in `remote_request_id`, and connects
nowhere but to an address that a server with the fleet's key has signed. It never takes a page's number from outside.
"""

import base64
import hmac
import secrets
from typing import Any

import msgspec

from everyflop.core.errors import RequestError
from everyflop.core.kv_transfer import Address, KVTransferConfig, Lease, TransferInfo
from everyflop.kv_cache.connectors.transfer.key import KEY_VARIABLE, SIGNATURE_BYTES, sign, transfer_key

FIELD = "kv_transfer_params"
_LONGEST_TICKET = 4096


class TransferParams(msgspec.Struct):
    """The other keys are ignored."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_request_id: str | None = None
    # What the prefill server made of a chat's messages.
    prompt_token_ids: list[int] | None = None


class _Ticket(msgspec.Struct):
    lease: str
    producer: Address
    facts: dict[str, str]


class Tickets:
    def __init__(self, config: KVTransferConfig | None) -> None:
        self._config = config
        self._key = transfer_key() if config else b""

    def lease_for(self, params: TransferParams | None, info: TransferInfo | None, stream: bool) -> Lease | None:
        if params is None or not (params.do_remote_decode or params.do_remote_prefill):
            return None
        if self._config is None or info is None:
            raise RequestError(f"{FIELD} needs a server that was started with --kv-transfer-config.", FIELD)
        if params.do_remote_decode and params.do_remote_prefill:
            raise RequestError(f"{FIELD} may set do_remote_decode or do_remote_prefill, not both.", FIELD)
        if not (self._config.produces if params.do_remote_decode else self._config.consumes):
            asked, role = "prefill" if params.do_remote_decode else "decode", self._config.kv_role
            raise RequestError(f"This server's kv_role is {role}, and {FIELD} takes it for a {asked} server.", FIELD)
        if params.do_remote_prefill:
            return self._redeem(params.remote_request_id or "", info)
        if stream:
            raise RequestError(f"With do_remote_decode the answer carries {FIELD}, so it cannot be streamed.", FIELD)
        return Lease(secrets.token_hex(16))

    def issue(self, lease: Lease, info: TransferInfo, prompt_tokens: int) -> dict[str, Any]:
        """In vLLM's shape. Pages are asked for by key, so there are no block ids."""
        assert info.side_channel is not None
        ticket = msgspec.msgpack.encode(_Ticket(lease.id, info.side_channel, info.facts))
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_engine_id": info.engine_id,
            "remote_request_id": base64.urlsafe_b64encode(sign(self._key, b"ticket", ticket) + ticket).decode(),
            "remote_block_ids": [],
            "remote_host": info.side_channel[0],
            "remote_port": info.side_channel[1],
            "remote_num_tokens": prompt_tokens,
            "tp_size": 1,
            "transfer_mode": "pull",
        }

    def _redeem(self, text: str, info: TransferInfo) -> Lease:
        try:
            data = base64.urlsafe_b64decode(text[:_LONGEST_TICKET])
        except ValueError:
            data = b""
        signature, data = data[:SIGNATURE_BYTES], data[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, sign(self._key, b"ticket", data)):
            raise RequestError(
                f"{FIELD} did not come from an everyflop prefill server that has this server's key. Pass on that "
                f"server's answer unchanged, and give servers on different machines the same {KEY_VARIABLE}.",
                FIELD,
            )
        ticket = msgspec.msgpack.decode(data, type=_Ticket)
        theirs, ours = ticket.facts, info.facts
        if names := [name for name in ours | theirs if theirs.get(name) != ours.get(name)]:
            listed = "; ".join(f"{name} ({theirs.get(name)} there, {ours.get(name)} here)" for name in names)
            where = f"{ticket.producer[0]}:{ticket.producer[1]}"
            raise RequestError(f"The prefill server at {where} and this decode server differ in {listed}.", FIELD)
        return Lease(ticket.lease, ticket.producer)
