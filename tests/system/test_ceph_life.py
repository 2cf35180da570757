"""A disk's life in Ceph: making, backing up, rolling back, moving and deleting it."""
import json
import os
import signal

from changing_disk import ChangingDisk, backup, dirty_ranges
from daemon_tools import NBD, ask, get, listed
from harness import FARBLK, KIB, LISTEN, MIB, read_at, wait_for
from proxy import Proxy
from recipes import blocks_of, run_block

OLD, NEW = b"old." * KIB, b"new!" * KIB


def start_daemon(lab, *arguments, **options):
    return lab.daemon("--listen", LISTEN, "--listen", NBD, *arguments, **options)


def new_name(lab):
    return f"rbd/{lab.path(lab.dir.name).name}"


def new_disk(lab, ceph, *arguments):
    disk = ChangingDisk(lab, start_daemon(lab, *arguments), "vm")
    disk.image = new_name(lab)
    disk.ask("export add", ceph.target(disk.image), "--size", "12M")
    return disk


def write(lab, uri, data, offset=0):
    disk = lab.connect(uri)
    disk.pwrite(data, offset)
    disk.shutdown()


def test_backups_of_a_clone_are_exact_and_small(lab, ceph):
    template = new_disk(lab, ceph)
    template.change(30)
    clone = ChangingDisk(lab, template.daemon, "clone")
    clone.ask("export add", ceph.target(new_name(lab)), "--from", "vm", "--size", "13M")
    assert clone.contents() == template.contents() + bytes(MIB)
    # Ceph names all of an object whose first block is among the first to be written.
    clone.check_nights(lab.dir / "backup.img", 3, slack=4 * MIB)

    other = ChangingDisk(lab, template.daemon, "other")
    other.ask("export add", ceph.target(new_name(lab)), "--from", "vm")
    other.ask("snapshot create", "inherited")
    backup(lab, "other@inherited", file := lab.dir / "other.img", other.daemon.uri)
    disk = lab.connect(other.uri)
    disk.trim(6 * MIB, 0)  # Of objects that only its parent has.
    disk.zero(5 * MIB, 7 * MIB)
    disk.shutdown()
    other.ask("snapshot create", "trimmed")
    assert not backup(lab, "other@trimmed", file, other.daemon.uri)["full"]
    assert file.read_bytes() == other.contents() != template.contents()
    other.ask("export remove", "--delete")

    assert "it has clones" in template.ask("export remove", "--delete", status=1).log
    clone.ask("export remove", "--delete")
    template.ask("export remove", "--delete")
    assert listed(lab, template.daemon, "snapshot") == {}
    assert lab.dir.name not in ceph.run("rbd", "ls").output


def test_a_backup_never_spoils_the_last_one_and_knows_when_to_copy_all(lab, ceph):
    disk, file = new_disk(lab, ceph), lab.dir / "backup.img"
    server, network = disk.daemon.uri, Proxy(lab, disk.daemon.uri)
    write(lab, disk.uri, OLD * 1024)
    disk.ask("snapshot create", "n9")
    write(lab, disk.uri, NEW * 512)
    disk.ask("snapshot create", "n10")
    old, new = disk.contents("n9"), disk.contents("n10")
    assert backup(lab, "vm@n9", file, server)["why_full"] == "there is no backup yet"
    assert file.stat().st_blocks * 512 < 5 * MIB and file.stat().st_mode & 0o777 == 0o600

    def begin(*options):
        network.delay = 0.2
        running = lab.spawn(FARBLK, "backup", "vm@n10", file, "--path", network.uri, *options)
        wait_for((lab.dir / "backup.img.farblk-new").exists, "the draft")
        return running

    for ending in signal.SIGKILL, signal.SIGINT:
        running = begin()
        assert backup(lab, "vm@n10", file, server, status=1)["error"]["code"] == "in-use"
        running.signal(ending)
        assert running.wait() != 0 and file.read_bytes() == old
        assert not backup(lab, "vm@n9", file, server)["changed"]
    running = begin("--outage-limit", 0.2)
    network.cut()
    assert running.wait() == 1 and "out of reach" in running.log
    lab.run("prlimit", "--fsize=1000000", FARBLK, "backup", "vm@n10", file, "--path", server,
            status=1)
    assert file.read_bytes() == old
    assert sorted(one.name for one in lab.dir.glob("backup*")) == ["backup.img",
                                                                   "backup.img.farblk"]

    disk.ask("snapshot create", "not-of-the-series")
    outcome = backup(lab, "vm@n", file, server, "--latest", "--verify")
    assert outcome["snapshot"] == "vm@n10" and outcome["read_bytes"] == 2 * MIB
    assert file.read_bytes() == new and not backup(lab, "vm@n10", file, server)["changed"]
    assert not backup(lab, "vm@n9", file, server)["full"] and file.read_bytes() == old

    times = file.stat()
    with file.open("r+b") as touched:
        touched.write(b"x")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "touched" in backup(lab, "vm@n9", file, server)["why_full"]
    disk.ask("snapshot delete", "n9")
    disk.ask("snapshot create", "n9")
    assert "no such snapshot" in backup(lab, "vm@n9", file, server)["why_full"]
    assert file.read_bytes() == new

    ask(lab, disk.daemon, "export add", "restored", file)
    assert backup(lab, "vm@n10", file, server, status=1)["error"]["code"] == "in-use"
    for name, target, status in ("vm", file, 2), ("vm@none", "x", 1), ("vm@n9", lab.dir, 1):
        backup(lab, name, target, server, status=status)


def test_nbd_clients_get_dirty_bitmaps(lab, ceph):
    disk = new_disk(lab, ceph)
    for number, name in enumerate("abc"):
        write(lab, disk.uri, NEW, number * 5 * MIB)
        disk.ask("snapshot create", name)
    uri = disk.uri + "@c"
    assert dirty_ranges(lab, uri, "a", "b") == [[(5 * MIB, 4096), (10 * MIB, 4096)],
                                                [(10 * MIB, 4096)]]
    contexts = json.loads(lab.run("nbdinfo", "--json", uri).output)["exports"][0]["contexts"]
    assert contexts == ["base:allocation", "qemu:dirty-bitmap:a", "qemu:dirty-bitmap:b"]
    lab.run("nbdinfo", "--map=qemu:dirty-bitmap:none", uri, status=1)
    command, = blocks_of("backups", "With other backup tools", {
        "monday nbd://192.0.2.1/web1@tuesday": f"b {uri}"})
    assert f"{10 * MIB} 4096 1 dirty" in " ".join(run_block(lab, command).output.split())
    host, port = disk.daemon.uri_of("nbd").removeprefix("nbd://").split(":")
    extents = lab.run("qemu-img", "map", "--output=json", "--image-opts",
                      f"driver=nbd,server.type=inet,server.host={host},server.port={port},"
                      "export=vm@c,x-dirty-bitmap=qemu:dirty-bitmap:b")
    assert [(one["start"], one["length"]) for one in json.loads(extents.output)
            if not one["data"]] == [(10 * MIB, 4096)]


def test_a_rollback_is_refused_under_any_gateways_writer_and_blocks_one_that_was_away(lab, ceph):
    disk = new_disk(lab, ceph, "--claim-grace", 0.5)
    other = start_daemon(lab, "--export", f"vm={ceph.target(disk.image)}", "--claim-grace", 0.5)
    write(lab, disk.uri, OLD)
    disk.ask("snapshot create", "good")
    disk.ask("export resize", "+4M")
    mapping = lab.map("vm", other.uri)
    write(lab, mapping.uri, NEW)
    refusal = disk.ask("snapshot rollback", "good", "--json", status=1)
    assert json.loads(refusal.output)["error"]["code"] == "in-use"

    mapping.kill()
    wait_for(lambda: disk.ask("snapshot rollback", "good", status=None).status == 0, "the rollback")
    assert disk.contents() == disk.contents("good") == OLD + bytes(12 * MIB - len(OLD))
    mapping.start()
    wait_for(lambda: "blocked" in ask(lab, mapping, "status").output, "the mapping to block")
    for daemon in disk.daemon, other:
        wait_for(lambda: get(lab, daemon, "exports/vm/size_bytes") == str(12 * MIB)
                 and get(lab, daemon, "exports/vm/problem") == "", "the old size")


def test_one_server_grows_into_a_cluster_under_a_running_guest(lab, ceph):
    image, target = lab.image(32 * MIB), ceph.target(new_name(lab))
    first, second = start_daemon(lab), start_daemon(lab)
    ask(lab, first, "export add", "vm1", image, "sector-size=4096", "id=one")
    mapping = lab.map("vm1", first.uri, "--session", "s1")
    fio = lab.fio(mapping.uri, "churn", seconds=120, size="4m")

    def await_writes(daemon):
        count = int(get(lab, daemon, "exports/vm1/stats/write_requests"))
        wait_for(lambda: int(get(lab, daemon, "exports/vm1/stats/write_requests")) > count + 300
                 or not fio.running, "the guest's writes")

    await_writes(first)
    steps = blocks_of("moving", "From one server to a cluster", {
        "rbd://rbd/vm1?user=farblk": target, "allow=192.0.2.2": "", "tcp://192.0.2.3": second.uri})
    for step, program in zip(steps, [first, second, mapping], strict=True):
        run_block(lab, f"{step.strip()} --control {program.control}")
        await_writes(first)
    assert first.stop() == 0
    await_writes(second)
    fio.finish()
    assert [get(lab, second, f"exports/vm1/{name}")
            for name in ("disk_id", "block_size")] == ["one", "4096"]
    assert ask(lab, mapping, "status", "--json").output.count('"replay": "needless"') == 1
    first.start()
    assert "only a copy" in ask(lab, first, "export add", "old", image, status=1).log


def test_a_move_out_of_ceph_leaves_no_gateway_with_the_old_image(lab, ceph):
    disk, file = new_disk(lab, ceph), lab.dir / "new.img"
    other = start_daemon(lab, "--export", f"vm={ceph.target(disk.image)}")
    mapping = lab.map("vm", disk.daemon.uri)
    user = lab.connect(mapping.uri)
    user.pwrite(OLD, 0)
    disk.ask("snapshot create", "before")
    refusal = ask(lab, other, "export move", "vm", file, status=1).log
    assert "through the gateway on" in refusal and not file.exists()

    disk.ask("export move", file)
    user.pwrite(NEW, 0)
    assert read_at(file, 0, len(NEW)) == NEW and disk.contents("before").startswith(OLD)
    status = json.loads(ask(lab, mapping, "status", "--json").output)
    assert status["mappings"][0]["replay"] == "ready"
    wait_for(lambda: "only a copy" in get(lab, other, "exports/vm/problem"), "the other to notice")
    assert "has left" in disk.ask("snapshot rollback", "before", status=1).log

    second_image = new_name(lab)
    disk.ask("export move", ceph.target(second_image))
    disk.daemon.restart()
    user.pwrite(OLD, MIB)
    assert ceph.contents(second_image).startswith(NEW + bytes(MIB - len(NEW)) + OLD)
    assert disk.contents("before").startswith(OLD)


def test_a_crash_between_the_two_records_of_a_move_is_mended(lab, ceph):
    """The old record has named the image, but the image's own does not say so yet."""
    image, name, daemon = lab.image(8 * MIB), new_name(lab), start_daemon(lab)
    ask(lab, daemon, "export add", "vm", image)
    user = lab.connect(lab.map("vm", daemon.uri).uri)
    user.pwrite(OLD * 64, 0)
    ask(lab, daemon, "export move", "vm", ceph.target(name), "--bps", "64K", "--no-wait")
    stranger = start_daemon(lab)
    assert "only a copy" in ask(lab, stranger, "export add", "vm", ceph.target(name), status=1).log
    facts = json.loads(ceph.run("rbd", "info", "--format=json", name).output)
    shared = "farblk_claims." + facts["id"]
    ceph.run("rados", "-p", "rbd", "getomapval", shared, "claims", lab.dir / "marker")
    record = get(lab, daemon, "exports/vm/defined_at")
    before = open(record).read()
    daemon.restart()

    ask(lab, daemon, "export move", "vm", ceph.target(name))
    daemon.kill()
    ceph.run("rados", "-p", "rbd", "setomapval", shared, "claims",
             "--input-file", lab.dir / "marker")
    with open(record, "w") as file:
        file.write(before)
    daemon.start()
    user.pwrite(NEW, 0)
    assert ceph.contents(name).startswith(NEW + OLD) and read_at(image, 0, len(OLD)) == OLD


def test_a_backup_destroys_nothing_but_an_earlier_one_of_its_disk(lab, ceph):
    disk, file = new_disk(lab, ceph), lab.dir / "backup.img"
    server = disk.daemon.uri
    ask(lab, disk.daemon, "export add", "other", ceph.target(ceph.new_image()))
    for name in "vm", "other":
        ask(lab, disk.daemon, "snapshot create", name, "a")

    def kept_by(snapshot):
        name = backup(lab, snapshot, file, server)["kept_as"]
        return name and read_at(name, 0, 4)

    file.write_bytes(b"mine")
    assert kept_by("vm@a") == b"mine"
    disk.ask("snapshot delete", "a")
    write(lab, disk.uri, OLD)
    disk.ask("snapshot create", "b")
    assert kept_by("vm@b") == ""
    assert kept_by("other@a") == OLD[:4]
    with file.open("r+b") as guest:
        guest.write(b"late")
    assert kept_by("other@a") == b"late"
    file.chmod(0o640)
    assert kept_by("other@a") == ""
    assert len(list(lab.dir.glob("backup.img.farblk-old*"))) == 3

    template, sealed = lab.image(), lab.image()
    sealed.chmod(0o400)
    ask(lab, disk.daemon, "export add", "template", template, "ro")
    for target in template, sealed:
        assert backup(lab, "vm@b", target, server, status=1)["error"]["code"] == "exists"
