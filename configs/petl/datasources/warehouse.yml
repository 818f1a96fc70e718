url: "jdbc:sqlite:../warehouse.db"
