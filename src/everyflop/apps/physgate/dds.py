"""Sends a passed plan over DDS, under the topic and type names that ROS 2 uses on the wire."""

import time
from functools import cache
from typing import Any

from cyclonedds.core import DDSException, Policy, Qos
from cyclonedds.domain import Domain, DomainParticipant
from cyclonedds.idl import make_idl_struct, types
from cyclonedds.pub import DataWriter
from cyclonedds.topic import Topic
from cyclonedds.util import duration
from rosbags.interfaces import Nodetype

from everyflop.apps.physgate.ros import ARM_TOPIC, TYPES, Cleared, messages
from everyflop.core.errors import EveryflopError

LOOPBACK = """<CycloneDDS><Domain>
<General>
  <Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces>
  <AllowMulticast>false</AllowMulticast>
</General>
<Discovery>
  <ParticipantIndex>auto</ParticipantIndex>
  <MaxAutoParticipantIndex>32</MaxAutoParticipantIndex>
  <Peers><Peer address="127.0.0.1"/></Peers>
</Discovery>
</Domain></CycloneDDS>"""
# Once the arm's controller is found, the other readers get this long to be found too.
_DISCOVERY_SECONDS = 1.0
# Volatile, so that a controller that starts later is not handed a stale motion.
_QOS = Qos(
    Policy.Reliability.Reliable(duration(seconds=1)),
    Policy.Durability.Volatile,
    Policy.DataRepresentation(use_cdrv0_representation=True),
)


def _field_type(description: Any) -> Any:
    kind, detail = description
    if kind == Nodetype.BASE:
        return str if detail[0] == "string" else getattr(types, detail[0])
    if kind == Nodetype.NAME:
        return _wire_type(detail)
    return types.sequence[_field_type(detail[0])]  # type: ignore[misc]


@cache
def _wire_type(ros_name: str) -> Any:
    """The IDL struct of a ROS message, built from the same definitions that the bag uses."""
    package, _, name = ros_name.split("/")
    fields = {field: _field_type(description) for field, description in TYPES.fielddefs[ros_name][1]}
    return make_idl_struct(name, f"{package}::msg::dds_::{name}_", fields)


def publish(cleared: Cleared, domain_id: int, config: str, wait_seconds: float) -> dict[str, int]:
    """Returns the number of readers that acknowledged each topic. Sends nothing unless the arm's topic has one."""
    try:
        domain = Domain(domain_id, config.encode("ascii", "xmlcharrefreplace").decode())
        participant = DomainParticipant(domain_id)
    except DDSException as error:
        raise EveryflopError(f"DDS cannot start in domain {domain_id} with this configuration: {error}") from error
    try:
        return _send(cleared, participant, wait_seconds)
    finally:
        domain.__del__()


def _send(cleared: Cleared, participant: DomainParticipant, wait_seconds: float) -> dict[str, int]:
    writers = {
        topic: DataWriter(participant, Topic(participant, f"rt{topic}", _wire_type(message.__msgtype__)), _QOS)
        for topic, message in messages(cleared, 0).items()
    }
    deadline = time.monotonic() + wait_seconds
    while not writers[ARM_TOPIC].get_matched_subscriptions():
        if time.monotonic() > deadline:
            raise EveryflopError(
                f"Nothing subscribed to {ARM_TOPIC} within {wait_seconds:g} s, so nothing was sent. "
                "Check --domain, and give --dds-config to reach another machine."
            )
        time.sleep(0.02)
    deadline = time.monotonic() + _DISCOVERY_SECONDS
    while time.monotonic() < deadline and not all(writer.get_matched_subscriptions() for writer in writers.values()):
        time.sleep(0.02)
    readers = {topic: len(writer.get_matched_subscriptions()) for topic, writer in writers.items()}
    # All are encoded before any is sent, so that the arm and the gripper start together.
    samples = {
        topic: _wire_type(message.__msgtype__).deserialize(bytes(TYPES.serialize_cdr(message, message.__msgtype__)))
        for topic, message in messages(cleared, time.time_ns()).items()
    }
    for topic, sample in samples.items():
        writers[topic].write(sample)
    for topic, writer in writers.items():
        if not writer.wait_for_acks(duration(seconds=wait_seconds)):
            raise EveryflopError(f"{topic} was sent, but a reader did not acknowledge it within {wait_seconds:g} s.")
    return readers
