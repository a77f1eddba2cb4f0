from layerline_cli.main import main

main()
