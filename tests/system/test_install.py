"""What `make install` leaves does the main job, with nothing from the checkout."""
from harness import BIN, SOURCE


def install(lab, prefix, **variables):
    lab.run("cmake", "--install", BIN.parent, "--prefix", prefix, env=dict(lab.env, **variables))


def test_the_installed_programs_run_the_demo(lab):
    programs = lab.dir / "prefix/bin"
    install(lab, programs.parent)
    assert str(BIN.parent) not in lab.run("ldd", programs / "farblkd", programs / "farblk").output
    assert "verified every block" in lab.run(SOURCE / "scripts/demo", programs).output


def test_destdir_stages_the_files_and_is_not_written_into_them(lab):
    install(lab, "/opt/farblk", DESTDIR=str(lab.dir / "stage"))
    root = lab.dir / "stage/opt/farblk"
    units = root / "lib/systemd/system"
    assert "\nExecStart=/opt/farblk/bin/farblkd " in (units / "farblkd.service").read_text()
    assert "\nExecStart=/opt/farblk/bin/farblk " in (units / "farblk-map@.service").read_text()
    for page in "man8/farblkd.8", "man8/farblk.8", "man5/farblkd.conf.5":
        assert (root / "share/man" / page).is_file()
