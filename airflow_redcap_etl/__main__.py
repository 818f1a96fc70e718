from airflow_redcap_etl.cli import main

raise SystemExit(main())
