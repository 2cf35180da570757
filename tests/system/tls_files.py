"""Keys and certificates for a scenario, made with GnuTLS's own tools."""
import shutil


def key_file(lab, *names):
    path = lab.path("keys")
    for name in names:
        lab.run("psktool", "-u", name, "-p", path)
    path.chmod(0o600)
    return path


class Authority:
    def __init__(self, lab):
        self._lab, self._dir = lab, lab.path("authority")
        self._dir.mkdir()
        self._certificate, self._key = self._dir / "ca-cert.pem", self._dir / "ca-key.pem"
        self._make_key(self._key)
        self._certtool(["cn = authority", "ca", "cert_signing_key", "crl_signing_key"],
                       "--generate-self-signed", "--load-privkey", self._key,
                       "--outfile", self._certificate)

    def _make_key(self, path):
        self._lab.run("certtool", "--generate-privkey", "--key-type=ecdsa", "--outfile", path)

    def _certtool(self, lines, *arguments):
        template = self._lab.path("template")
        template.write_text("\n".join(lines) + "\n")
        self._lab.run("certtool", "--no-text", "--template", template, *arguments)

    def _sign(self, lines, *arguments):
        self._certtool(lines, "--load-ca-certificate", self._certificate,
                       "--load-ca-privkey", self._key, *arguments)

    def issue(self, side, name, *lines, purpose=None):
        """A folder with ca-cert.pem and the certificate and key of a "server" or a "client"."""
        folder = self._lab.path(side)
        folder.mkdir()
        self.vouch_in(folder)
        self._make_key(folder / f"{side}-key.pem")
        self._sign([f"cn = {name}", f"tls_www_{purpose or side}", "signing_key", *lines],
                   "--generate-certificate", "--load-privkey", folder / f"{side}-key.pem",
                   "--outfile", folder / f"{side}-cert.pem")
        return folder

    def issue_for_loopback(self):
        return self.issue("server", "localhost", "dns_name = localhost", "ip_address = 127.0.0.1")

    def vouch_in(self, folder):
        shutil.copy(self._certificate, folder)

    def revoke(self, client_folder, server_folder):
        self._sign(["crl_next_update = 30", "crl_number = 1"], "--generate-crl",
                   "--load-certificate", client_folder / "client-cert.pem",
                   "--outfile", server_folder / "ca-crl.pem")
