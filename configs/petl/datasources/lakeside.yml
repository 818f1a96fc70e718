url: "jdbc:sqlite:../lakeside.db"
