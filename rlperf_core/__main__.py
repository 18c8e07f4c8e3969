from rlperf_core.cli.app import main

main()
