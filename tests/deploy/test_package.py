"""The programs, away from the checkout."""

from harness import BIN, need, output_of


def test_the_deb_names_its_libraries_and_its_programs_train(job, tmp_path):
    need("dpkg-shlibdeps")
    output_of("cpack", "--config", BIN.parent / "CPackConfig.cmake", "-B", tmp_path / "out")
    (package,) = (tmp_path / "out").glob("halfstep_*.deb")
    assert "libgrpc++" in output_of("dpkg-deb", "--field", package, "Depends")
    output_of("dpkg-deb", "--extract", package, tmp_path / "root")
    output_of(
        tmp_path / "root/usr/bin/halfstep", "run", job, "--dir", "run", "--workers", 2, cwd=tmp_path
    )
    assert (tmp_path / "run/model/model.safetensors").exists()
