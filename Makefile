# The front door; CMake does the work. `make help` lists the targets.

PREFIX ?= /usr/local
BUILD ?= build
JOBS ?= $(shell nproc)
# Compiling several sources as one saves most of the time spent on headers.
UNITY ?= ON
# ON for developers and CI. A warning from a newer compiler must not stop a user's build.
WERROR ?= OFF
SOAK_SECONDS ?= 600
FUZZ_SECONDS ?= 300

CCACHE := $(shell command -v ccache)
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DCMAKE_UNITY_BUILD=$(UNITY) \
	-DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) -DFARBLK_WERROR=$(WERROR)
RELEASE = $(CONFIGURE) -B $(BUILD) -DCMAKE_BUILD_TYPE=RelWithDebInfo $(CMAKE_FLAGS)
SANITIZED = $(CONFIGURE) -DCMAKE_CXX_FLAGS='-O0 -g1' -DCMAKE_UNITY_BUILD_BATCH_SIZE=32
# One more than there are cores, since the tests spend much of their time waiting.
CTEST = ctest --output-on-failure --no-tests=error -j$$(($(JOBS) + 1)) $(CTEST_FLAGS)
GUEST_PROGRESS = $(abspath $(BUILD))/guest-progress
# g++ 12's sanitizers cannot cope with the wide address randomisation of recent kernels.
FIXED_ADDRESSES = setarch -R
# The suites in which threads meet, by their ctest labels.
THREADED = core|nbd|contract|transport|config|daemon|e2e|outages|one_writer|daemon_config
THREADED := $(THREADED)|daemon_service|ghost_writes|isolation|upstream|queues
THREADED := $(THREADED)|export_commands|unavailable|limits|freeze|watching|replay|nvme.*
# Slow there, and its requests take the same ways as those of the other contract tests.
BULK_DATA = DataOfAnySize
# These test the simulation itself, by searching hundreds of seeds: too slow under a sanitizer.
OF_THE_MODEL = Simulation.Finds

.NOTPARALLEL:
.PHONY: all deps demo tests test test-host test-vm asan test-asan tsan test-tsan soak fuzz lint format \
	bench install deb clean help

all: ## Build the optimised programs and library into build/
	@scripts/install-deps --check build
	$(RELEASE) -DFARBLK_TESTS=OFF
	cmake --build $(BUILD) -j$(JOBS)

deps: ## Install the Debian packages that any target needs
	@scripts/install-deps

demo: ## Install what is missing, build, then export, map and verify a scratch disk
	@scripts/install-deps build demo
	@$(MAKE) --no-print-directory all
	@scripts/demo $(BUILD)/bin

tests:
	@scripts/install-deps build ceph test
	$(RELEASE) -DFARBLK_TESTS=ON
	cmake --build $(BUILD) -j$(JOBS)

test: ## Install what is missing, build and run every test, the guest's included
	@echo 'On two cores, the build takes 4 minutes, the tests on the host 5 and those in the guest 28.'
	@$(MAKE) --no-print-directory tests
	@scripts/install-deps guest vm package
	@: >$(GUEST_PROGRESS)
	tail -f --pid=$$$$ $(GUEST_PROGRESS) & \
		GUEST_PROGRESS=$(GUEST_PROGRESS) exec $(CTEST) --test-dir $(BUILD)

test-host: tests ## Run the tests that need no guest (CTEST_FLAGS='-R NAME' picks some)
	$(CTEST) --test-dir $(BUILD) -LE 'guest|package'

test-vm: ## Run only the tests with this system's qemu, libblkio and tlshd
	@scripts/install-deps build vm
	@$(MAKE) --no-print-directory all
	FARBLK_BIN=$(BUILD)/bin tests/vm/run

asan:
	$(SANITIZED) -B $(BUILD)-asan -DFARBLK_SANITIZE=address,undefined
	cmake --build $(BUILD)-asan -j$(JOBS)

test-asan: asan ## Run the host tests under AddressSanitizer and UBSan
	$(FIXED_ADDRESSES) $(CTEST) --test-dir $(BUILD)-asan -LE 'guest|package' -E '$(OF_THE_MODEL)'

tsan:
	$(SANITIZED) -B $(BUILD)-tsan -DFARBLK_SANITIZE=thread
	cmake --build $(BUILD)-tsan -j$(JOBS)

test-tsan: tsan ## Run the tests of the threaded parts under ThreadSanitizer
	$(FIXED_ADDRESSES) $(CTEST) --test-dir $(BUILD)-tsan -L '^($(THREADED))$$' -E '$(BULK_DATA)'

soak: tests ## Run the simulation on fresh seeds for SOAK_SECONDS (600)
	FARBLK_SIM_SECONDS=$$(($(SOAK_SECONDS) / 2)) $(BUILD)/test-bin/sim_test \
		--gtest_filter='Simulation.KeepsThePromises*'

fuzz: ## Run each libFuzzer target for FUZZ_SECONDS
	@scripts/install-deps build ceph test fuzz
	$(CONFIGURE) -B $(BUILD)-fuzz -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_CXX_FLAGS='-O1 -g1' \
		-DFARBLK_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build $(BUILD)-fuzz -j$(JOBS) --target fuzzer
	scripts/fuzz $(BUILD)-fuzz $(FUZZ_SECONDS) $(JOBS)

lint: ## Check formatting, layering, C++, shell, Python and the manual pages
	@scripts/install-deps build ceph test lint
	scripts/lint

format: ## Format the C++ sources
	scripts/lint --fix format

bench: ## Measure beside other servers (BENCH_FLAGS=--help lists the choices)
	@scripts/install-deps build ceph test bench
	@$(MAKE) --no-print-directory all
	FARBLK_BIN=$(BUILD)/bin /usr/bin/python3 -B tests/bench --output $(BUILD)/bench $(BENCH_FLAGS)

install: all ## Install under PREFIX (/usr/local), staged in DESTDIR if that is set
	DESTDIR='$(DESTDIR)' cmake --install $(BUILD) --prefix '$(PREFIX)'

deb: ## Build the Debian packages into build/, and check them with lintian
	@scripts/install-deps build ceph package
	@$(MAKE) --no-print-directory all
	packaging/build-deb $(BUILD)

clean: ## Remove everything that was built
	rm -rf $(BUILD) $(BUILD)-asan $(BUILD)-tsan $(BUILD)-fuzz build-lint

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' Makefile
