# A quick part of the tests on other platforms, from Debian 12 on x86-64. See docs/cpu.md.
ARM := .venv-arm
WINDOWS := .venv-windows
QUICK := -m pytest @tests/platforms/quick.txt

.PHONY: test-arm test-windows

# The first processor has every extension. The second has none, which a session must find out.
test-arm: $(ARM)/ready
	QEMU_CPU=max,sve=off,sme=off,pauth=off $(ARM_PYTHON) $(QUICK)
	QEMU_CPU=cortex-a72 $(ARM_PYTHON) -m pytest tests/codegen/llvm/test_dot_products.py -k quantized_model

# Python in Wine does not start if a standard stream is a file.
test-windows: SHELL := bash -o pipefail
test-windows: $(WINDOWS)/ready
	: | $(WINE) $(WINDOWS)/python/python.exe $(QUICK) 2>&1 | cat

# pip reads the conditions on dependencies for this machine, so it misses colorama, which Windows needs.
WHEELS = $(TEST)/bin/python -m pip install --quiet --upgrade --only-binary :all: . --group emulated

ARM_PYTHON = $(ARM)/usr/bin/python
# apt keeps its lists and downloads in the folder, and so needs no privileges and installs nothing.
ARM_APT = apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
	-o Dir::State=$(abspath $(ARM))/apt -o Dir::State::status=/dev/null -o Dir::Cache=$(abspath $(ARM))/apt

$(ARM)/ready: pyproject.toml tests/platforms/qemu-python | $(TEST)/ready
	mkdir -p $(ARM)/apt/lists/partial $(ARM)/apt/archives/partial
	$(ARM_APT) update
	$(ARM_APT) install --download-only --no-install-recommends python3 libstdc++6
	for package in $(ARM)/apt/archives/*.deb; do dpkg-deb --extract $$package $(ARM); done
	install tests/platforms/qemu-python $(ARM_PYTHON)
	$(WHEELS) --target $(ARM)/wheels --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--python-version $$($(ARM_PYTHON) -c 'import platform; print(platform.python_version())')
	touch $@

# Wine's own C library lacks functions that NumPy calls, so conda's comes first.
WINE = WINEPREFIX=$(abspath $(WINDOWS))/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b' \
	WINEPATH=$(abspath $(WINDOWS))/python/Library/bin PYTHONPATH=$(abspath src) wine

# Python 3.12 crashes Wine 8.
$(WINDOWS)/ready: pyproject.toml | $(TEST)/ready
	micromamba create --quiet --yes --prefix $(abspath $(WINDOWS))/python --platform win-64 --channel conda-forge python=3.11
	$(WHEELS) --target $(WINDOWS)/python/Lib/site-packages --platform win_amd64 --python-version 3.11
	$(WINE) winecfg -v win10
	touch $@
