"""Acme's driver library has HIP's interface, under its own name."""

from tsrun.devices.hip import Hip, HipDriver


class AcmeDriver(HipDriver):
    api = Hip("libacme.so")
