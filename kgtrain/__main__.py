from kgtrain.cli.main import main

main()
